#!/usr/bin/env bash
# Every submission on the suite. The defaults are for runs a hundred times as long, so each family
# gets one rate for all seven workloads, chosen beforehand and not tuned. Arguments go to `study`.
set -euo pipefail

study() {
  algoperf-shim study --submissions="$1" --hparam learning_rate="$2" --hparam warmup_factor=0.1 "${@:3}"
}

# The baseline keeps its own tuned settings.
study tuned_nadamw,nadamw,muon,shampoo,soap,schedule_free 0.012 "$@"
study adamw,adafactor,ademamix,cautious_nadamw,sam 0.012 "$@"
study lamb 0.03 "$@"
study lion 0.002 "$@"
study momentum,nesterov 0.1 "$@"
