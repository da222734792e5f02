"""Sprint with one link of its chain swapped for another, which the key `ablation` names."""

from collections.abc import Callable
from dataclasses import dataclass

import optax

from submissions import sprint
from submissions.core import Context, Submission, setting
from submissions.optim import pacing, recipe
from submissions.optim.chains import clip, named_chain

Links = dict[str, optax.GradientTransformation]


def _falling_decay(s: sprint.SprintSettings, context: Context) -> Links:
    share = recipe.decay_share(recipe.Recipe(**s.numbers()), context.learning_rate)
    decay = context.add_weight_decay()
    shrunk = optax.scale(share).update
    return {"decay": optax.stateless(lambda u, p: decay.update(u, (), shrunk(p, ())[0])[0])}


CHANGES: dict[str, Callable[[sprint.SprintSettings, Context], Links]] = {
    "unpaced": lambda s, x: {"rate": optax.scale(-x.learning_rate)},
    "any_size": lambda s, x: {"size": optax.identity()},
    "one_norm": lambda s, x: {"weigh": clip(s.grad_clip)},
    "plain_decay": _falling_decay,
    "level_decay": lambda s, x: {"decay": pacing.cautious_decay(x.add_weight_decay(), 1)},
}


@dataclass(frozen=True, kw_only=True)
class AblatedSettings(sprint.SprintSettings):
    ablation: str | None = setting(None, f"One of: {'; '.join(CHANGES)}.")


def build(s: AblatedSettings, context: Context) -> optax.GradientTransformation:
    swapped = CHANGES[s.ablation](s, context) if s.ablation else {}
    return named_chain(sprint.links(s, context) | swapped)


SUBMISSION = Submission(AblatedSettings, build, traced=True, finite_updates=True, clips=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
