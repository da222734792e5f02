import json
import re

import pytest

from algoperf_shim.runner.loading import builtin_names
from submissions.core import Settings
from submissions.core.fields import fields_of

from .support import ROOT

DOCS = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}


def test_the_table_of_hyperparameters_is_the_codes():
    rows = re.findall(
        r"^\| `(\w+)` \| `(.*?)` \| (.*) \|$", DOCS["hyperparameters.md"], re.MULTILINE
    )
    assert rows == [(f.name, json.dumps(f.default), f.doc) for f in fields_of(Settings).values()]


def test_every_submission_is_described():
    assert [name for name in builtin_names() if f"`{name}`" not in DOCS["algorithms.md"]] == []


@pytest.mark.parametrize("page", [name for name, text in DOCS.items() if "```python" in text])
def test_the_examples_run(page):
    for code in re.findall(r"```python\n(.*?)```", DOCS[page], re.DOTALL):
        assert "assert" in code
        exec(code, {})
