"""Settings that depend on the run, and roles that are found only for those who read them."""

from dataclasses import dataclass, replace

import jax
import optax
import pytest

from submissions.core import Settings, Submission, setting

from .support import TOY, Run, python


@dataclass(frozen=True, kw_only=True)
class ByRun(Settings):
    matrices: int | None = setting(None, "How many parameters are matrices.")
    steps: int | None = setting(None, "The total steps.")

    def resolve(self, run):
        assert jax.tree.structure(run.roles) == jax.tree.structure(run.params)
        matrices = sum(role.is_matrix for role in jax.tree.leaves(run.roles))
        return replace(self, matrices=matrices, steps=self.steps or run.total_steps)


BY_RUN = Submission(ByRun, lambda s, context: context.descend())


def test_resolve_sees_the_run_and_a_resumed_trial_keeps_its_result(monkeypatch):
    run = Run(BY_RUN, {"step_hint_factor": 0.5})
    assert (run.rest.settings.matrices, run.rest.settings.steps) == (3, 50)
    assert Run(BY_RUN, {"steps": 7}).rest.settings.steps == 7
    run.step().prepare_for_eval()
    monkeypatch.setattr(ByRun, "resolve", lambda self, run: replace(self, matrices=0, steps=0))
    assert run.resumed().step().rest.settings.steps == 50


@pytest.mark.parametrize("hook", ["for_horizon", "for_start", "for_data"])
def test_a_hook_that_nothing_calls_is_refused(hook):
    cls = type("Old", (Settings,), {hook: lambda self, *_: self})
    with pytest.raises(TypeError, match=rf"Old\.{hook}.*resolve"):
        Submission(cls, BY_RUN.build)


def test_roles_that_only_an_update_reads_are_found():
    def build(s, context):
        def heads_only(updates, params):
            return jax.tree.map(
                lambda u, role: u * float(role.kind == "head"), updates, context.roles
            )

        return context.descend(optax.stateless(heads_only))

    run = Run(Submission(Settings, build), {"warmup_steps": 0})
    before = run.snapshot()[1]
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), before, run.step().params)
    assert moved["Dense_2"]["kernel"] and sum(jax.tree.leaves(moved)) == 1
    assert Run("nadamw", workload=TOY).rest.config.roles is None


def test_a_plain_trial_imports_no_optional_feature():
    code = """
import sys
from tests.support import Run
Run("nadamw").train(2).prepare_for_eval().resumed().step()
print(*(name for name in sys.modules if name.startswith("submissions.")))
"""
    optional = ("submissions.core.features", "submissions.core.migrations", "submissions.precision")
    assert [name for name in python("-c", code).split() if name.startswith(optional)] == []
