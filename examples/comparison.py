"""From an optimizer's file to a tuned comparison, an ablation and a sensitivity figure."""

from pathlib import Path

from algoperf_shim import api

mine, workload = Path(__file__).with_name("my_optimizer.py"), "digits"
tuned = [api.tune(x, workload, num_tuning_trials=4, horizon=0.1) for x in (mine, "nadamw")]
budget = {"num_studies": 2, "step_hint": 100, "experiment_dir": "experiments/paper"}

study = api.study(tuned, workload, stop_at_target=False, **budget)
print(api.compare(study.folder, baseline="nadamw_tuned").to_frame())

print(api.ablate(tuned[0], workload, [{"beta1": 0.0}], **budget).to_frame())

figure, numbers = api.sensitivity(tuned, workload, factors=[0.25, 1, 4], **budget).plot()
figure.savefig("sensitivity.png", dpi=200)
print(numbers[["optimizer", "factor", "loss", "low", "high"]])
