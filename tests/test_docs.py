import re

import jax
import pytest

from algoperf_shim.runner.plan.loading import builtin_names
from submissions import core, optim, precision, sharding
from submissions.core.hyperparameters import fields_of

from .support import ROOT, Run, submission

DOCS = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}


def test_every_exported_name_and_hyperparameter_is_in_the_manual():
    names = [name for package in (core, optim, precision, sharding) for name in package.__all__]
    for name in builtin_names():
        names += fields_of(submission(name).SUBMISSION.settings)
    manual = "".join(DOCS.values())
    assert sorted({name for name in names if not re.search(rf"\b{name}\b", manual)}) == []


def test_every_submission_is_described():
    assert [name for name in builtin_names() if f"`{name}`" not in DOCS["quick-start.md"]] == []


def examples_of(page):
    """Runs each, and returns the names that it defined."""
    for code in re.findall(r"```python\n(.*?)```", DOCS[page], re.DOTALL):
        exec(code, names := {})
        yield names


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in DOCS.items() if "```python" in text])
def test_the_examples_run_and_their_submissions_train(page):
    for names in examples_of(page):
        if "SUBMISSION" in names:
            run = Run(names["SUBMISSION"], {"learning_rate": 0.01})
            before = run.loss()
            assert run.train(60).prepare_for_eval().loss() < 0.9 * before


def test_the_example_of_an_optimizers_own_numbers_logs_them():
    (names,) = (names for names in examples_of("writing.md") if "metrics" in names)
    run = Run(names["SUBMISSION"], {}).train(3).prepare_for_eval()
    largest = max(abs(mu).max() for mu in jax.tree.leaves(run.state["optimizer"][0].mu))
    assert run.log.rows[2]["optimizer/largest_momentum"] == largest > 0


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], file
