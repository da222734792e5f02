import re
import shlex

import pytest

from .support import ROOT, python

COMMANDS = re.findall(
    r"^algoperf-shim (.*?)(?: +#.*)?$", (ROOT / "README.md").read_text("utf-8"), re.M
)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
@pytest.mark.parametrize("command", ["run", *COMMANDS])
def test_the_readmes_commands_end_well(command, tmp_path):
    arguments = [ROOT / word if (ROOT / word).is_file() else word for word in shlex.split(command)]
    printed = python("-m", "algoperf_shim", *arguments, cwd=tmp_path)
    assert "target reached" in printed if arguments[0] == "run" else printed
