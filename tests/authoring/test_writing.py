"""The API for a user's own algorithm."""

import dataclasses

import jax
import optax
import pytest

from submissions.core import Settings, Submission

from ..support import ROOT, Run, assert_close


def test_the_example_reaches_a_target(shim):
    example = ROOT / "examples" / "my_optimizer.py"
    assert len(example.read_text().splitlines()) <= 26
    assert "target reached" in shim("run", f"--submission_path={example}")


def test_a_transformation_that_needs_the_loss_gets_it():
    def update(grads, state, params, *, value):
        return jax.tree.map(lambda g: -value * g, grads), state

    by_loss = optax.GradientTransformationExtraArgs(lambda _: (), update)
    run = Run(Submission(Settings, lambda s, context: by_loss)).train(1).prepare_for_eval()
    fixed = Submission(Settings, lambda s, context: optax.sgd(run.log.rows[0]["loss"]))
    assert_close(run.params, Run(fixed).train(1).params, atol=1e-6)


def test_mistakes_are_explained():
    class Undecorated(Settings):
        beta: float = 0.9

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Untyped(Settings):
        learning_rate = 0.1

    def branching(s, context):
        return optax.sgd(0.1 if s.weight_decay > 0 else 0.2)

    for arguments, message in [
        ((dict, branching), "subclass of Settings"),
        ((Undecorated, branching), "Put @dataclass"),
        ((Untyped, branching), "learning_rate needs its type"),
        ((Settings, optax.sgd(0.1)), "takes a function"),
    ]:
        with pytest.raises(TypeError, match=message):
            Run(Submission(*arguments))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "error", [TypeError("got an unexpected keyword argument 'value'"), ValueError("trees differ")]
)
@pytest.mark.parametrize("place", ["init", "update"])
def test_an_authors_own_error_reaches_her_unchanged_and_at_once(place, error, traced):
    calls = []

    def fail(*_, **__):
        calls.append(place)
        raise error

    own = optax.with_extra_args_support(optax.identity())._replace(**{place: fail})
    with pytest.raises(type(error)) as caught:
        Run(Submission(Settings, lambda s, x: x.by_role(own, own), traced=traced)).step()
    assert caught.value is error and calls == [place]


def test_build_may_branch_on_a_setting_unless_it_is_declared_traced():
    def build(s, context):
        return optax.sgd(0.1 if s.weight_decay > 0 else 0.2)

    expected = Run(Submission(Settings, lambda s, x: optax.sgd(0.2))).step().params
    assert_close(Run(Submission(Settings, build)).step().params, expected)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        Run(Submission(Settings, build, traced=True))
