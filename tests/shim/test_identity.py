"""What makes two trials the same, and that each command gets its own."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim import api
from algoperf_shim.cache import CACHE_VARIABLE
from algoperf_shim.imports import Imports, code_digest
from algoperf_shim.runner.plan.loading import PLUGIN
from algoperf_shim.runner.store.identity import Identity
from algoperf_shim.runner.store.labels import ExistingTrial, TrialGroup, places_for
from algoperf_shim.runner.store.versions import Version
from algoperf_shim.runner.trial import compiles

from ..support import ROOT, python
from .test_store import LINE, mine, study  # noqa: F401

pytestmark = pytest.mark.once


def ran(row):
    """The seed and the learning rate with which a row's trial really ran."""
    flags = json.loads(Path(row["folder"], "flags_0.json").read_text())
    return flags["rng_seed"], flags["hparams"].get("learning_rate")


def test_muon_does_not_import_sprints_files_and_sprint_does():
    muon, sprint = (Imports().add_entry(PLUGIN / name).files for name in ("muon.py", "sprint.py"))
    own = {PLUGIN / "optim" / f"{name}.py" for name in ("sprint", "tiled_soap", "factors")}
    assert own <= sprint and not own & muon


@pytest.mark.slow
def test_every_file_that_runs_in_a_trial_is_among_those_that_it_is_known_by():
    code = f"""
import sys
from tests.support import Run
seen = set()
sys.setprofile(lambda frame, event, _: seen.add(frame.f_code.co_filename))
Run("muon", dict(weight_average="ema", precision="bfloat16")).train(2).prepare_for_eval()
sys.setprofile(None)
print(*(name for name in seen if name.startswith({str(PLUGIN)!r})))
"""
    imports = (
        "from submissions import muon, precision, sharding\n"  # An import is no use of a file.
    )
    called = set(map(Path, python("-c", imports + code).split()))
    assert len(called) > 30 and called <= Imports().add_entry(PLUGIN / "muon.py").files


def test_a_helper_counts_wherever_it_is_imported_from(tmp_path, monkeypatch):
    files = {
        "project/entry.py": "import near, optax\nfrom far_package.inner import x\n",
        "project/near.py": "def f():\n    from . import lazy\n",
        "project/lazy.py": "",
        "project/unused.py": "",
        "elsewhere/far_package/__init__.py": "",
        "elsewhere/far_package/inner.py": "from .deep import x\n",
        "elsewhere/far_package/deep.py": "x = 1\n",
        "elsewhere/far_package/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    found = Imports().add_entry(tmp_path / "project/entry.py")
    assert found.files == {tmp_path / name for name in files if "unused" not in name}
    assert found.libraries == {"optax"}


def test_only_what_code_does_changes_its_digest(tmp_path):
    def digest(text):
        (tmp_path / "a.py").write_bytes(text.encode())
        return code_digest(tmp_path / "a.py")

    plain = digest("def f(x):\n    return x + 0\n")
    assert (
        digest('\ufeff"""Text."""\r\ndef f( x ):  # Why.\r\n  "More."\r\n  return (x+0)') == plain
    )
    others = ("x + 0.0", "x - 0", "x + False", "0 + x", "x + ''", "x + None")
    assert len({plain, *(digest(f"def f(x):\n    return {x}\n") for x in others)}) == 7


@pytest.mark.slow
def test_an_edit_to_the_package_touches_only_the_trials_that_import_it(tmp_path):
    for package in ("submissions", "algoperf_shim"):
        shutil.copytree(ROOT / package, tmp_path / "copy" / package)

    def folders_after(edited, seeds):
        if edited:
            with (tmp_path / "copy" / edited).open("a") as file:
                file.write("\nEDITED = True\n")
        flags = f"--submissions=muon --workloads=digits --num_studies={seeds} --max_global_steps=1"
        command = [sys.executable, "-P", "-m", "algoperf_shim", "study", *flags.split(), "--jobs=0"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "copy")}
        subprocess.run([*command, "--notimed"], cwd=tmp_path, env=environment, check=True)
        return {"/".join(path.parts[-5:-2]) for path in tmp_path.rglob("outcome.json")}

    first = folders_after(None, 1)
    second = folders_after("submissions/optim/sprint.py", 2)
    assert second - first == {"muon/study_1/digits_jax"}
    third = folders_after("algoperf_shim/workloads/layers.py", 1)
    assert third - second == {"muon/study_0/digits_v2_jax"}
    assert folders_after("submissions/optim/muon.py", 1) - third == {
        "muon_v2/study_0/digits_v2_jax"
    }


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "rate"), [(7, 0.001), (0, 0.1), (0, 0.001)])
def test_two_commands_at_once_each_get_their_own_trials(shim, seed, rate):
    others = []

    def while_waiting(tasks):
        others.extend(study("adamw", hparams={"learning_rate": 0.001}).rows)
        return contextlib.nullcontext(lambda active: None)

    (row,) = study(
        "adamw", rng_seed=seed, hparams={"learning_rate": rate}, watch=while_waiting
    ).rows
    assert (ran(row), ran(others[0])) == ((seed, rate), (0, 0.001))
    is_same = (seed, rate) == (0, 0.001)
    assert (row["folder"] == others[0]["folder"]) == is_same
    assert (row["submission"] == others[0]["submission"]) == (rate == 0.001)


@pytest.mark.slow
def test_after_folders_are_merged_each_seed_is_found_and_none_runs_again(shim):
    (first,) = study("adamw", experiment_dir="a").rows
    (second,) = study("lion", rng_seed=1, experiment_dir="b").rows
    shutil.copytree("b", "a", dirs_exist_ok=True)
    rows = study(["adamw", "lion"], 2, experiment_dir="a").rows
    assert [ran(row)[0] for row in rows] == [row["seed"] for row in rows] == [0, 0, 1, 1]
    assert (rows[0]["seconds"], rows[3]["seconds"]) == (first["seconds"], second["seconds"])
    assert {row["seeds"] for row in api.score("a").rows} == {2}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["(x, y)", "[(x[:50], y[:50]), (x[50:], y[50:])]"])
def test_data_that_changes_within_one_process_gives_new_trials(shim, form):
    Path("own.py").write_text(f"""
import flax.linen as nn, numpy as np, optax
from algoperf_shim.workloads import make_workload
x, y = np.random.RandomState(0).randn(100, 2), np.load("targets.npy")
data, held_out = {form}, (x, x[:, :1])
workload = make_workload(nn.Dense(1), optax.squared_error, data, validation=held_out, steps=40)
""")
    rows = []
    for sign in (-1, 1, -1):
        np.save("targets.npy", sign * np.random.RandomState(0).randn(100, 2)[:, :1])
        keys = {"hparams": {"learning_rate": 0.3}, "num_studies": 1, "jobs": 0}
        rows += api.study("adamw", "own.py", **keys).rows
    assert [row["workload"] for row in rows] == ["own", "own_v2", "own"]
    assert rows[1]["validation"] < 0.1 < 1 < rows[0]["validation"] and rows[2] == rows[0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_trial_keeps_its_source_the_packages_version_and_the_commit(mine):  # noqa: F811
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    folder = Path(study(mine).rows[0]["folder"])
    origin = json.loads((folder / "origin.json").read_text())
    assert origin["git_commit"] == commit
    assert origin["package_version"] == importlib.metadata.version("algoperf-submissions")
    Path("helper.py").write_text("SIGN = 2")
    assert (folder / "source/helper.py").read_text() == "SIGN = 1"
    assert (folder / "source/mine.py").read_text() == Path(mine).read_text()
    edited = Path(study(mine).rows[0]["folder"])
    assert json.loads((edited / "origin.json").read_text())["git_commit"] == f"{commit}-dirty"


@pytest.mark.slow
def test_a_configuration_that_was_tuned_on_other_code_is_marked(mine, shim):  # noqa: F811
    tuned = api.tune(mine, LINE, num_tuning_trials=2, jobs=0)
    study(os.fspath(tuned), 2, stop_at_target=False)
    assert "other code" not in shim("compare", "experiments/study")
    Path("helper.py").write_text("SIGN = 0.01")
    study(os.fspath(tuned), 2, stop_at_target=False)
    for command in ("compare", "score"):
        lines = shim(command, "experiments/study").splitlines()
        rows = [line for line in lines if " mine_tuned" in line]
        assert rows and all(("_v2" in x) == ("tuned on other code" in x) for x in rows)
    assert api.tune(mine, LINE, num_tuning_trials=2, jobs=0).folder.name == "mine_v2"


VERSIONS = st.builds(Version, st.sampled_from("ab"), st.just(""), st.sampled_from("xy"))
COMMANDS = st.tuples(st.sampled_from(["mine", "mine_v2"]), VERSIONS, st.sampled_from("pq"))


@given(st.lists(st.tuples(COMMANDS, st.sets(st.integers(0, 3), min_size=1)), max_size=6))
def test_no_series_of_commands_pools_two_experiments_and_each_finds_its_place_again(commands):
    existing_trials, first_places = [], []
    for (label, version, settings), seeds in commands:
        wanted = [
            TrialGroup(
                label, "w", Identity(version, seed, "", settings), 9, has_one_configuration=True
            )
            for seed in seeds
        ]
        first_places.append(places := places_for(wanted, existing_trials))
        existing_trials += [ExistingTrial(place, one.identity, 9) for one, place in places.items()]
    for a in existing_trials:
        for b in existing_trials:
            old, new = a.identity.version, b.identity.version
            assert a.place.label != b.place.label or old.code == new.code
            assert (a.place.workload == b.place.workload) == (old.workload == new.workload)
            assert a.place != b.place or a.identity == b.identity
    for places in first_places:
        assert places_for(list(places), existing_trials) == places


@pytest.fixture
def cache_hits(monkeypatch, tmp_path, without_the_tests_cache):
    """Gives a list that grows with each program that JAX takes from a persistent cache."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    # A fast machine compiles the step of these tests' small model in less than the default.
    monkeypatch.setattr(compiles, "MIN_COMPILE_SECONDS", 0)
    hits = []
    jax.monitoring.register_event_listener(
        lambda event, **_: hits.extend([event] * event.endswith("/cache_hits"))
    )
    return hits


@pytest.mark.slow
def test_a_repeated_run_takes_its_step_from_the_cache_and_its_time_is_not_scored(shim, cache_hits):
    rows = []
    for _ in range(2):
        compiles.forget_compiles()
        before = len(cache_hits)
        rows += api.run("adamw", LINE, max_global_steps=5).rows
    assert len(cache_hits) > before == 0 and rows[0]["validation"] == rows[1]["validation"]
    assert list(Path("cache/compiled").glob("*train_step*"))
    assert jax.config.jax_compilation_cache_dir is None
    assert "--timed" in shim("score", "experiments", "--by=time", status=2)


@pytest.mark.slow
def test_the_cache_keeps_to_its_size(shim, cache_hits, monkeypatch):
    def size():
        return sum(path.stat().st_size for path in Path("cache/compiled").glob("*-cache"))

    compiles.forget_compiles()  # A program that an earlier test left in memory is not written.
    api.run("adamw", LINE, max_global_steps=1)
    monkeypatch.setattr(compiles, "CACHE_BYTES", limit := size() * 5 // 4)
    for name in ("lion", "nesterov"):
        api.run(name, LINE, max_global_steps=1)
    assert 0 < size() <= limit


@pytest.mark.slow
def test_a_timed_trial_uses_no_cache_not_even_the_users_own(shim, cache_hits):
    own = {"jax_compilation_cache_dir": "own", "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in own}
    try:
        compiles._configure(own)
        compiles.forget_compiles()
        study("adamw", timed=False, experiment_dir="untimed")
        assert list(Path("own").glob("*train_step*")) and not Path("cache/compiled").exists()
        cache_hits.clear()
        with compiles.compiles() as compiled:
            study(["first=adamw", "second=adamw"])
    finally:
        compiles._configure(before)
    assert not cache_hits and sum("train_step" in name for name in compiled) == 2


@pytest.mark.slow
def test_the_trials_of_a_sensitivity_share_one_compile_and_apply_each_factor_once(shim):
    keys = {"learning_rate_factor": 0.5}
    with compiles.compiles() as compiled:
        api.sensitivity("sprint", LINE, factors=[1, 2, 4], hparams=keys, num_studies=2, jobs=0)
    assert sum("train_step" in name for name in compiled) == 1
    logs = sorted(Path("experiments").glob("*/*/study_0/*/*/measurements.csv"))
    peaks = [np.nanmax(np.genfromtxt(x, delimiter=",", names=True)["learning_rate"]) for x in logs]
    assert np.divide(peaks, peaks[0]) == pytest.approx([1, 2, 4], rel=1e-4)
