import json
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

import submissions
from algoperf_shim.runner.plan.loading import builtin_names, hparams_dir, load_submission

from ..support import ROOT, Run, assert_close, training_part
from ..toy import make_batch

EXAMPLE = ROOT / "examples" / "my_optimizer.py"
SELF, EXTERNAL = (("--output_dir=out", f"--tuning_ruleset={name}") for name in ("self", "external"))


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.once
def test_every_entry_imports_without_our_packages(shim, tmp_path):
    for name in (*builtin_names(), EXAMPLE):
        shim("export", name, *SELF)
    names = [*builtin_names(), EXAMPLE.stem]
    assert sorted(path.name for path in (tmp_path / "out" / "self_tuning").iterdir()) == sorted(
        names
    )
    code = "import sys; sys.modules.update(submissions=None, algoperf_shim=None)\n"
    code += "".join(f"from out.self_tuning.{n}.submission import update_params\n" for n in names)
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_an_entry_has_only_what_it_needs(shim, tmp_path):
    shim("export", "muon", *EXTERNAL, '--authors=A: "B"\n# C', "--hparam=precision=bf16")
    folder = tmp_path / "out" / "external_tuning" / "muon"
    files = files_in(folder)
    assert {"submission.py", "requirements.txt", "optim/muon.py", "core/step.py"} <= files
    assert not files & {"optim/soap.py", "optim/shampoo.py", "sharding/operators.py", "nadamw.py"}
    assert (folder / "submission.py").read_text() == (ROOT / "submissions/muon.py").read_text()
    info = yaml.safe_load((folder / "submission_info.yml").read_text())
    assert info["authors"] == 'A: "B"\n# C' and info["ruleset"] == "external"
    assert info["submission_folder"] == info["submission_name"]
    points = json.loads((hparams_dir() / "muon.json").read_text())
    assert json.loads((folder / "tuning_search_space.json").read_text()) == [
        {**point, "precision": "bf16"} for point in points
    ]


def exported(shim, tmp_path, source, name, **hparams):
    """Returns the entry's module. Its relative imports reach only the entry's own files."""
    flags = (f"--hparam={key}={json.dumps(value)}" for key, value in hparams.items())
    shim("export", source, *SELF, f"--name={name}", *flags)
    return load_submission(str(tmp_path / "out" / "self_tuning" / name)).module


def test_the_example_carries_no_optional_feature_and_says_where_to_read(shim, tmp_path):
    shim("export", EXAMPLE, *SELF)
    folder = tmp_path / "out" / "self_tuning" / "my_optimizer"
    files = files_in(folder)
    assert len(files) <= 25
    assert not [x for x in files if x.startswith(("core/features", "core/migrations", "precision"))]
    readme = (folder / "README.md").read_text()
    assert submissions.__version__ in readme and "own code is in `submission.py`." in readme
    assert set(re.findall(r"`([\w/]+\.py)`", readme)) <= files


FEATURES = {
    "precision": {"precision": "fp8", "fp8_scaling": "delayed", "grad_accumulation_steps": 2},
    "spelling": {"precision": "fp32"},
    "loss_scale": {"loss_scale": 8},
    "accumulation": {"grad_accumulation_steps": 2},
    "ghost": {"norm_batch_size": 8},
    "average": {"weight_average": "ema"},
    "sharding": {"sharding": "full"},
    "echo": {"echo_limit": 2},
    "diagnostics": {"diagnostics_period": 1},
    "roles": {"roles": {"Dense_0/kernel": "vector"}},
    "mask": {"weight_decay_mask": "hidden", "weight_decay": 0.5},
}


def test_an_entry_refuses_a_hyperparameter_whose_code_it_lacks(shim, tmp_path):
    entry = exported(shim, tmp_path, EXAMPLE, "bare")
    for hparams in FEATURES.values():
        with pytest.raises(ValueError, match=r"exported without .* Export it again"):
            Run(entry, hparams)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("source", "name", "hparams"),
    [
        *((EXAMPLE, name, hparams) for name, hparams in FEATURES.items() if name != "spelling"),
        *((name, name, {}) for name in ("nadamw", "schedule_free", "muon")),
    ],
)
def test_an_entry_has_all_that_its_trial_imports_through_a_skip_and_a_resume(
    shim, tmp_path, source, name, hparams
):
    def batches(step):
        batch = make_batch(step)
        return {**batch, "inputs": batch["inputs"] * (np.nan if step == 1 else 1)}

    entry = exported(shim, tmp_path, source, name, **hparams)
    run = Run(entry, batches=batches).train(3).prepare_for_eval()
    resumed = run.resumed().train(2).prepare_for_eval()
    run.train(2).prepare_for_eval()
    assert_close(training_part(resumed.snapshot()), training_part(run.snapshot()))
    assert run.state["skipped"] == 1
    assert any(key.startswith("fault/") for key in run.log.rows[1]) == (name == "diagnostics")


def test_an_entry_refuses_an_earlier_releases_checkpoint(shim, tmp_path):
    run = Run(exported(shim, tmp_path, "momentum", "old")).step().prepare_for_eval()
    run.state = {**run.state, "version": np.int32(3)}
    with pytest.raises(ValueError, match="reads only its own"):
        run.step()


def test_an_entry_has_a_feature_that_only_one_configuration_or_resolve_turns_on(shim, tmp_path):
    resolve = """
    def resolve(self, run):
        return replace(self, weight_average="ema") if run.total_steps > 100_000 else self


def build"""
    source = EXAMPLE.read_text().replace("import dataclass", "import dataclass, replace")
    (tmp_path / "idea.py").write_text(source.replace("\n\ndef build", resolve))
    points = [{"grad_accumulation_steps": steps} for steps in (1, 1, 1, 1, 2)]
    (tmp_path / "idea.json").write_text(json.dumps(points))
    shim("export", "idea.py", *EXTERNAL)
    features = files_in(tmp_path / "out/external_tuning/idea/core/features")
    assert {"averaging.py", "evaluation.py", "accumulation.py"} <= features
    assert not features & {"mixed_precision.py", "roles.py"}


@pytest.mark.parametrize("name", ["sprint", EXAMPLE])
@pytest.mark.slow
@pytest.mark.once
def test_frozen_values_give_the_originals_weights(shim, tmp_path, name):
    keys = {"one_minus_beta1": 0.5, "warmup_steps": 2, "loss_scale": {"initial_scale": 4}}
    keys["roles"] = {"Dense_0/kernel": "vector"}
    shim("export", name, *SELF, "--name=x", *(f"--hparam={k}={json.dumps(keys[k])}" for k in keys))
    entry = load_submission(str(tmp_path / "out" / "self_tuning" / "x")).module
    runs = Run(entry), Run(load_submission(str(name)).module, keys)
    assert_close(*(run.train(8).prepare_for_eval().params for run in runs))


def test_an_override_of_ones_own_eps_leaves_epsilon_alone(shim, tmp_path):
    source = re.sub(r"\bSettings\b", "AdamSettings", EXAMPLE.read_text())
    (tmp_path / "idea.py").write_text(
        source.replace("\n\n\ndef build", "\n    eps: float = 1\n\n\ndef build")
    )
    (tmp_path / "idea.json").write_text('[{"epsilon": 0.25}]')
    assert "exactly 5" in shim("export", "idea.py", *EXTERNAL, status=2)
    (tmp_path / "idea.json").write_text(json.dumps([{"epsilon": 0.25}] * 5))
    shim("export", "idea.py", *EXTERNAL, "--hparam=eps=0.5")
    written = tmp_path / "out/external_tuning/idea/tuning_search_space.json"
    assert json.loads(written.read_text()) == [{"epsilon": 0.25, "eps": 0.5}] * 5


def test_an_entry_is_as_the_rules_want_it_and_says_that_it_was_tuned_on_short_runs(shim, tmp_path):
    (tmp_path / "Idea.py").write_text(f"import tabulate, msgspec\n{EXAMPLE.read_text()}")
    tuned = {"submission_path": "Idea.py", "tuning_seed": 100, "tuning_steps": 450}
    (tmp_path / "shared.json").write_text(json.dumps(tuned))
    authors = 'A: "B" \x7f\x85\u2028 \U0001f600 # c\nd'
    assert "runs of 450 steps" in shim("export", "shared.json", *SELF, f"--authors={authors}")
    folder = tmp_path / "out/self_tuning/idea"
    info = (folder / "submission_info.yml").read_text("utf-8")
    assert yaml.safe_load(info)["authors"] == authors and "runs of 450 steps" in info
    comment, pin = (folder / "requirements.txt").read_text().splitlines()
    assert comment.startswith("# ") and pin.startswith("msgspec==")


@pytest.mark.slow
@pytest.mark.once
def test_a_users_modules_come_along_however_they_are_imported(shim, tmp_path):
    sources = {
        "idea.py": "import math, rich, msgspec, helper as h  # é\r\n"
        "import submissions.optim as o\r\n"
        "from algoperf_shim import spec\r\n"
        "from parts.deep import (\r\n    B,\r\n)\r\n"
        "from submissions.adamw import *\r\n"
        "def late():\r\n    é = 1; from submissions import sam; return h.A, B, o.cautious, sam\r\n",
        "helper.py": "A = 1\n",
        "unused.py": "",
        "parts/__init__.py": "",
        "parts/deep.py": "from helper import A\nfrom submissions.optim import cautious\nB = A\n",
    }
    (tmp_path / "parts").mkdir()
    for name, text in sources.items():
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    shim("export", "idea.py", *SELF)
    folder = tmp_path / "out" / "self_tuning" / "idea"
    assert "unused.py" not in files_in(folder)
    pins = [line for line in (folder / "requirements.txt").read_text().split() if "==" in line]
    assert [pin.split("==")[0] for pin in pins] == ["msgspec"]  # The runner's flax brings rich.
    code = (
        "import sys, types; sys.modules.update(submissions=None, helper=None, parts=None, "
        "algoperf_shim=None, algoperf=types.SimpleNamespace(spec=0))\n"
        "from out.self_tuning.idea.submission import late; assert late()[:2] == (1, 1)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_a_search_space_is_written_as_the_official_runner_reads_it(shim, tmp_path):
    space = '{"learning_rate": {"min": 0.1, "max": 1, "scaling": "Log"}, "beta1": 0.5, "beta2": 0}'
    (tmp_path / "space.json").write_bytes(space.encode("utf-16"))
    flags = "--tuning_search_space=space.json", "--hparam=one_minus_beta2=0.1"
    shim("export", "adamw", *EXTERNAL, *flags)
    written = tmp_path / "out/external_tuning/adamw/tuning_search_space.json"
    assert json.loads(written.read_text("utf-8")) == {
        "learning_rate": {"min": 0.1, "max": 1, "scaling": "log"},
        "beta1": {"feasible_points": [0.5]},
        "one_minus_beta2": {"feasible_points": [0.1]},
    }


@pytest.mark.parametrize(
    "line, message",
    [
        ("import submissions.optim", "line 1: `import submissions.optim` can't be moved"),
        ("from algoperf_shim import errors", "no such module"),
        ("from . import core", "two modules named 'core'"),
    ],
)
def test_imports_that_cannot_move_are_explained(shim, tmp_path, line, message):
    (tmp_path / "core.py").write_text("")
    (tmp_path / "idea.py").write_text(f"{line}\n{EXAMPLE.read_text()}")
    assert message in shim("export", "idea.py", *SELF, status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.once
def test_nothing_is_lost_to_a_second_export(shim, tmp_path):
    folder = tmp_path / "out" / "self_tuning" / "lion"
    shim("export", "lion", *SELF)
    (folder / "notes.txt").write_text("mine")
    assert "--overwrite" in shim("export", "lion", *SELF, status=2)
    assert "nearest" in shim("export", "lion", *SELF, "--overwrite", "--hparam=lr=1", status=2)
    assert "not an earlier export" in shim("export", folder, *SELF, "--overwrite", status=2)
    assert "--name" in shim("export", "lion", *SELF, "--name=../x", status=2)
    assert (folder / "notes.txt").exists()
    shim("export", "lion", *SELF, "--overwrite")
    assert not (folder / "notes.txt").exists()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["self_tuning"]
