"""Two workloads of the suite, at ten times their total steps and at four times their width."""

from ..fashion import Workload as _Clothes
from ..shakespeare import Workload as _Text


class FashionLong(_Clothes):
    """`fashion`, for ten times as many steps."""

    step_hint, eval_period_steps = 10 * _Clothes.step_hint, 10 * _Clothes.eval_period_steps
    chosen_batch_size, max_allowed_runtime_sec = _Clothes.default_batch_size, 1200


class ShakespeareLong(_Text):
    """`shakespeare`, for ten times as many steps."""

    step_hint, eval_period_steps = 10 * _Text.step_hint, 10 * _Text.eval_period_steps
    chosen_batch_size, max_allowed_runtime_sec = _Text.default_batch_size, 1200


class FashionWide(_Clothes):
    """`fashion`, at four times its width."""

    model = _Clothes.model.clone(width=4 * _Clothes.model.width)
    chosen_batch_size, max_allowed_runtime_sec = _Clothes.default_batch_size, 1200


class ShakespeareWide(_Text):
    """`shakespeare`, at four times its width and with four times its heads."""

    model = _Text.model.clone(width=4 * _Text.model.width, heads=4 * _Text.model.heads)
    chosen_batch_size, max_allowed_runtime_sec = _Text.default_batch_size, 1200
