"""Adafactor: a second moment stored by row and by column (arXiv 1804.04235)."""

from dataclasses import dataclass

import optax

from .core import Context, Settings, Submission, setting


@dataclass(frozen=True, kw_only=True)
class AdafactorSettings(Settings):
    """Adafactor's hyperparameters."""

    learning_rate: float = 1.7e-3
    weight_decay: float = 0.08
    warmup_factor: float = 0.05
    beta1: float | None = setting(
        0.9, "Decay of the momentum. If null, none is kept.", at_least=0, below=1, search=True
    )
    decay_exponent: float = setting(
        0.8, "At step t, the second moment's decay is 1 - t^-decay_exponent.", above=0, at_most=1
    )
    clipping_threshold: float = setting(1.0, "Largest RMS of a leaf's direction.", above=0)
    min_dim_size_to_factor: int = setting(
        128, "A leaf with a shorter side than this keeps its whole second moment.", at_least=1
    )
    multiply_by_parameter_scale: bool = setting(False, "Scale each step by its leaf's RMS.")


def build(s: AdafactorSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η (EMA(clip(g / √v)) + λ w), where v is factored by row and column."""
    return context.descend(
        optax.scale_by_factored_rms(
            decay_rate=s.decay_exponent, min_dim_size_to_factor=s.min_dim_size_to_factor
        ),
        optax.clip_by_block_rms(s.clipping_threshold),
        optax.scale_by_param_block_rms() if s.multiply_by_parameter_scale else optax.identity(),
        optax.identity() if s.beta1 is None else optax.ema(s.beta1, debias=False),
    )


SUBMISSION = Submission(AdafactorSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
