import json
from pathlib import Path

import pytest

from algoperf_shim.authoring.check import check, fitting
from algoperf_shim.authoring.check.findings import Subject
from algoperf_shim.authoring.check.training import ReferenceRun
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.plan.options import Options

from ..support import ROOT

pytestmark = pytest.mark.once
CORRECT = Path(__file__).with_name("handwritten.py").read_text()
POINT = {"learning_rate": 0.1, "dropout_rate": 0.1, "label_smoothing": 0.1}
BOX = "Box = jax.tree_util.register_static(type('Box', (), {}))"
SHRUNK = "jax.tree.map(lambda p: 0.9 * p, current_param_container)"


def fault(name, words, *edits):
    """`edits` are pairs of old and new text, which turn the correct submission into this one."""
    trains = name not in ("import", "functions", "batch_sizes")
    return pytest.param(name, words, edits, id=words, marks=[pytest.mark.slow] * trains)


def in_state(leaf):
    return (
        ("carry = (state,", 'carry = (state | {"extra": None},'),
        ("(new, rest)", f'(new | {{"extra": {leaf}}}, rest)'),
    )


FAILURES = [
    fault("import", "no_such_library", ("import jax\n", "import no_such_library\n")),
    fault("functions", "data_selection is missing", ("def data_selection", "def select")),
    fault("functions", "update_params by keyword", ("batch, rng, **given", "batch, key, **given")),
    fault("functions", "init_optimizer_state by position", ("hyperparameters, rng):", "rng):")),
    fault(
        "batch_sizes",
        "no batch size for finewebedu_lm.",
        ("return 64", "return None if 'lm' in workload_name else 64"),
    ),
    fault("batch_sizes", "30 for ogbg", ("return 64", "return {'ogbg': 30}.get(workload_name, 8)")),
    fault("learning", "must return a pair", ("return state, {}", "return state")),
    fault("learning", "entry.py, line 34", ('h["learning_rate"] * m', 'h["lr"] * m')),
    fault("learning", "have not moved", ('h["learning_rate"] * m', "0 * m")),
    fault("learning", "goes uphill", ('h["learning_rate"] * m', '-h["learning_rate"] * m')),
    fault("learning", "not finite", ('h["learning_rate"] * m', 'm / state["steps"]')),
    fault(
        "recompiling",
        "again at each step",
        ("jitted(workload, h,", "jax.jit(lambda *a: step(workload, *a))(h,"),
    ),
    fault("batch_norm", "never updated", ("}, params, new_state", "}, params, model_state")),
    fault("batch_norm", "update_batch_norm=False", ("rng, True,", "rng, False,")),
    fault("regularisation", "sets dropout_rate", (', dropout_rate=h["dropout_rate"]', "")),
    fault("regularisation", "sets label_smoothing", (', h["label_smoothing"]', "")),
    fault(
        "masked_batch",
        "NaN",
        ('jnp.maximum(out["n_valid_examples"], 1)', 'out["n_valid_examples"]'),
    ),
    fault(
        "repeatability",
        "second trial",
        ("    state, rest =", '    HPARAMS["learning_rate"] *= 0.9\n    state, rest ='),
    ),
    fault(
        "evaluation",
        "change the result",
        ("state, current_param_container, model_state\n", f"state, {SHRUNK}, model_state\n"),
    ),
    fault(
        "checkpoints",
        "a typed random key at state/extra/0; a str at state/extra/1; an array of size zero",
        *in_state("(jax.random.key(0), 'adam', jnp.zeros(0))"),
    ),
    fault(
        "checkpoints",
        "a Box at state/extra",
        ("HPARAMS = ", f"{BOX}\nHPARAMS = "),
        *in_state("Box()"),
    ),
    fault(
        "checkpoints",
        "resumed trial differs",
        ("return state, {}", "return {}, state"),
        ("state, rest = given", "rest, state = given"),
        ("(new, rest)", "(rest, new)"),
    ),
    fault(
        "devices",
        "devices differ",
        ('h["learning_rate"] * m', 'h["learning_rate"] * m / jax.device_count()'),
    ),
]
WARNINGS = [
    fault("functions", "prepare_for_eval is missing", ("def prepare_for_eval", "def prepare")),
    fault("checkpoints", "leading device axis", ('if state["steps"].ndim:', "if False:")),
]


def write(folder, edits, space=None):
    text = CORRECT
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "entry.py").write_text(text)
    if space is not None:
        (folder / "entry.json").write_bytes(space if isinstance(space, bytes) else space.encode())
    return str(folder / "entry.py")


def findings_of(path, name):
    """Stops at that check. Those before it must have no failure."""
    for result in check(Options(submission_path=path)):
        if result.name == name:
            assert all(finding.fix for finding in result.findings)
            return [(finding.is_failure, finding.problem) for finding in result.findings]
        assert not result.failed, result
    raise AssertionError(f"{name} did not run")


@pytest.mark.parametrize("name, words, edits", FAILURES)
def test_finds_the_failure(tmp_path, name, words, edits):
    found = findings_of(write(tmp_path, edits), name)
    assert any(is_failure and words in problem for is_failure, problem in found), found


@pytest.mark.parametrize("name, words, edits", WARNINGS)
def test_gives_the_warning(tmp_path, name, words, edits):
    ((is_failure, problem),) = findings_of(write(tmp_path, edits), name)
    assert not is_failure and words in problem


@pytest.mark.parametrize(
    "space, is_failure, words",
    [
        ('[{"learning_rate": 0.1,}]', True, "no comma before"),
        ('[{"a": 1}, {"b": 1}]', True, "same keys"),
        ('{"a": {"feasible_points": 0.1}}', True, "put the value in [ ]"),
        ('{"a": {"min": 0.1, "max": 1, "scaling": "Log"}}', True, 'write "log"'),
        (json.dumps([POINT] * 5).encode("utf-8-sig"), True, "can't decode"),
        (json.dumps([POINT]), False, "1 of the 5"),
    ],
)
def test_finds_a_broken_search_space(tmp_path, space, is_failure, words):
    (found,) = findings_of(write(tmp_path, [], space), "search_space")
    assert found[0] == is_failure and words in found[1]


def test_an_ignored_hyperparameter_is_a_failure_only_if_the_search_space_has_it(tmp_path):
    edits = [(', dropout_rate=h["dropout_rate"]', ""), (', h["label_smoothing"]', "")]
    space = json.dumps([{"learning_rate": 0.1, "dropout_rate": 0.0}] * 5)
    found = findings_of(write(tmp_path, edits, space), "regularisation")
    assert [is_failure for is_failure, _ in found] == [True, False]


@pytest.mark.slow
def test_a_submission_that_updates_only_now_and_then_is_given_time(tmp_path):
    edit = ('h["learning_rate"] * m', 'jnp.where(state["steps"] % 50 == 49, 0.1 * m, 0)')
    assert findings_of(write(tmp_path, [edit]), "checkpoints") == []


def test_a_failure_skips_what_needs_it_and_sets_the_status(shim, tmp_path):
    printed = shim("check", write(tmp_path, [("def update_params", "def update")]), status=1)
    assert "Fix: Define update_params(workload, " in printed
    assert "skipped  devices: functions failed" in printed
    assert "There is no submission" in shim("check", "missing.py", status=2)
    assert "Name a submission" in shim("check", status=2)


@pytest.mark.slow
def test_a_correct_submission_passes_and_warnings_have_their_own_status(shim, tmp_path):
    path = write(tmp_path, [], json.dumps([POINT]))
    assert "Failures: 0. Warnings: 1." in shim("check", path, "--strict", status=3)
    assert "Failures: 0. Warnings: 0." in shim("check", path, "--tuning_ruleset=self", "--strict")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["sprint", "muon", "shampoo", "schedule_free", "sam", ROOT / "examples" / "my_optimizer.py"],
)
def test_each_kind_of_ours_passes(shim, name):
    """The others differ from these only in an update rule, and have the contract's tests."""
    assert "skipped" not in shim("check", name, "--strict")


@pytest.mark.slow
def test_finds_the_faults_of_the_leaderboards_schedule_free(shim, leaderboard):
    pytest.importorskip("optax.contrib._schedule_free", reason="that entry needs a later optax")
    entry = leaderboard / "submissions" / "self_tuning" / "schedule_free_adamw_jax_v2"
    printed = shim("check", entry, status=1)
    assert "FAILURE  batch_norm" in printed and "It sets label_smoothing to 0.2" in printed


@pytest.mark.parametrize(("mode", "warned"), [("replicated", True), ("optimizer_state", False)])
@pytest.mark.slow
@pytest.mark.once
def test_state_that_crowds_an_official_card_gets_a_warning(mode, warned, tmp_path):
    (space := tmp_path / "space.json").write_text(json.dumps([{"sharding": mode}]))
    findings = list(fitting.memory(ReferenceRun(Subject(load_submission("sprint"), space))))
    assert [f.is_failure for f in findings] == [False] * warned
    assert all(
        "finewebedu_lm, where its state and weights take 8.3 GB" in f.problem for f in findings
    )
