"""Plain optax transformations and schedules. Their numeric arguments may be traced."""

from .adam import (
    cautious,
    scale_by_ademamix,
    scale_by_nadam,
    schedule_free_adamw,
    schedule_free_eval_params,
)
from .finder import find_roles
from .fine_tuning import is_pretrained
from .hyperball import scale_by_hyperball
from .kl_soap import scale_by_kl_soap
from .loop_state import applied_rate, averaged_params
from .matrices import on_matrices
from .muon import orthogonalize, scale_by_muon
from .normuon import scale_by_neuron_rms

# These three and `sprint` shadow the modules of the same names. `from .muon import` still works.
from .optimizers import muon, shampoo, soap
from .qhadam import scale_by_qhadam
from .schedules import (
    gpt3_schedule,
    warmup_constant,
    warmup_cosine,
    warmup_quadratic,
    warmup_stable_decay,
)
from .shampoo import scale_by_graft, scale_by_shampoo
from .soap import scale_by_soap
from .sprint_optimizer import sprint
from .tiled_soap import scale_by_tiled_soap
from .wrappers import with_float32_weights

__all__ = [
    "applied_rate",
    "averaged_params",
    "cautious",
    "find_roles",
    "gpt3_schedule",
    "is_pretrained",
    "muon",
    "on_matrices",
    "orthogonalize",
    "scale_by_ademamix",
    "scale_by_graft",
    "scale_by_hyperball",
    "scale_by_kl_soap",
    "scale_by_muon",
    "scale_by_nadam",
    "scale_by_neuron_rms",
    "scale_by_qhadam",
    "scale_by_shampoo",
    "scale_by_soap",
    "scale_by_tiled_soap",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "shampoo",
    "soap",
    "sprint",
    "warmup_constant",
    "warmup_cosine",
    "warmup_quadratic",
    "warmup_stable_decay",
    "with_float32_weights",
]
