"""What a runner or a tool may use of the plugin, besides what its other packages export."""

from ..core import evaluation, saved
from ..core.batch_norm import has_statistics
from ..core.evaluation import KEPT_BATCHES, evaluates_other_weights
from ..core.fields import Field, fields_of, is_number, plain
from ..core.gradients import Objective
from ..core.hyperparameters import as_mapping, field_name, read_settings, same_setting
from ..core.layout import PeriodicWork, Shardings, layout_of
from ..core.output_layers import output_layers, trace_of
from ..core.programs import jitted, own_copy
from ..core.resolving import (
    first_settings,
    for_weights,
    takes_dropout_rate,
    trial_settings,
)
from ..core.roles import roles_of, traced_heads
from ..core.saved import leaves_by_path
from ..core.scalers import PRECISION_KEYS
from ..core.schedule import learning_rate, timeline_of
from ..core.state import Carry, TrainState
from ..core.step_config import configure
from ..core.trial import SELF_TUNING_BUDGET, Trial
from ..core.workload import Batch, MetricsLogger, ModelState, Params, Workload
from ..optim.matrices import OnMatricesState
from ..optim.paths import named_leaves
from ..optim.role import STACK, size_along
from ..precision import jaxprs
from ..precision.jaxprs import array_type
from ..sharding.mesh import BATCH_AXIS

__all__ = [
    "BATCH_AXIS",
    "KEPT_BATCHES",
    "PRECISION_KEYS",
    "SELF_TUNING_BUDGET",
    "STACK",
    "Batch",
    "Carry",
    "Field",
    "MetricsLogger",
    "ModelState",
    "Objective",
    "OnMatricesState",
    "Params",
    "PeriodicWork",
    "Shardings",
    "TrainState",
    "Trial",
    "Workload",
    "array_type",
    "as_mapping",
    "configure",
    "evaluates_other_weights",
    "evaluation",
    "field_name",
    "fields_of",
    "first_settings",
    "for_weights",
    "has_statistics",
    "is_number",
    "jaxprs",
    "jitted",
    "layout_of",
    "learning_rate",
    "leaves_by_path",
    "named_leaves",
    "output_layers",
    "own_copy",
    "plain",
    "read_settings",
    "roles_of",
    "same_setting",
    "saved",
    "size_along",
    "takes_dropout_rate",
    "timeline_of",
    "trace_of",
    "traced_heads",
    "trial_settings",
]
