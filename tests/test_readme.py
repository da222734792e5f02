import re
import shlex

import pytest

from algoperf_shim.cache import CACHE_VARIABLE

from .support import ROOT, python

README = (ROOT / "README.md").read_text("utf-8")
# A race takes minutes, and has tests of its own.
COMMANDS = re.findall(r"^algoperf-shim (?!race )(.*?)(?: +#.*)?$", README, re.M)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
def test_the_demo_reaches_its_target_and_leaves_its_step_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    assert "target reached" in python("-m", "algoperf_shim", "run", cwd=tmp_path)
    assert list((tmp_path / "cache" / "compiled").glob("*train_step*"))


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
@pytest.mark.parametrize("command", COMMANDS)
def test_the_readmes_commands_end_well(command, tmp_path):
    arguments = [ROOT / word if (ROOT / word).is_file() else word for word in shlex.split(command)]
    printed = python("-m", "algoperf_shim", *arguments, cwd=tmp_path)
    assert "target reached" in printed if arguments[0] == "run" else printed


def test_the_readmes_optimizer_is_the_example_files_code():
    (shown,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    example = (ROOT / "examples" / "my_optimizer.py").read_text("utf-8")
    _docstring, _, code = example.partition('"""\n\n')
    assert shown == code
