"""Entries that were tuned on other code, and trials whose seconds don't count."""

from pathlib import Path

import pytest

from algoperf_shim import api
from algoperf_shim.errors import ShimError

from .logs import write_run

MARK = "tuned on other code"
TUNED = {"tuned_with": 24, "hparams": {"learning_rate": 0.1}}
SECONDS = "777.0"  # Those of step 100, at which every trial here meets its target.


def write_pool(root, **flags):
    """The flags are those of `mine`."""
    for seed in range(2):
        rows = [(1, 0.1, 2), (100, 0.95, 0.2 + seed / 100)]
        write_run(root, "mine", seed, rows, flags=TUNED | flags)
        write_run(root, "base", seed, rows, flags=TUNED)


@pytest.mark.parametrize("baseline", ["base", "mine"])
def test_tuning_on_other_code_is_marked_in_every_table(shim, tmp_path, baseline):
    write_pool(tmp_path / "logs", tuned_on_other_code=True)
    flags = ("logs", f"--baseline={baseline}", "--output_dir=out")
    assert shim("score", *flags).count(MARK) >= 3
    assert MARK in shim("compare", *flags)
    api.report("logs", baseline=baseline).save("out", formats=["md", "tex"])
    texts = [path.read_text("utf-8") for path in Path("out").iterdir()]
    assert len(texts) == 14 and all(MARK in text and "incomplete:" not in text for text in texts)


def test_tuning_on_other_code_is_marked_in_rows_and_legends_and_earns_no_credit(tmp_path):
    write_pool(tmp_path, tuned_on_other_code=True)
    report = api.report(tmp_path, baseline="base")
    for result in (report, api.compare(tmp_path, baseline="base")):
        found = {
            r["submission"]: (r["note"], r["tuning_trials"], r["incomplete"]) for r in result.rows
        }
        assert found == {"mine": (MARK, None, ""), "base": ("", 24, "")}
    for chart in report.charts:
        figure, numbers = report.plot(chart)
        labels = {text.get_text() for text in figure.legends[0].get_texts()}
        assert {"base", f"mine ({MARK})"} <= labels
        assert set(numbers.submission[numbers.note == MARK]) == {"mine"}
    report.write_page(tmp_path / "page.html")
    tables = (tmp_path / "page.html").read_text("utf-8").split("<table")[1:]
    assert len(tables) == 4 and all(MARK in table.partition("</table>")[0] for table in tables)


@pytest.mark.parametrize("flags", [{}, {"timed": True, "tuned_on_other_code": False}])
def test_a_trial_is_timed_and_unmarked_unless_it_says_otherwise(shim, tmp_path, flags):
    write_pool(tmp_path, **flags)
    printed = shim("score", ".")
    assert SECONDS in printed and MARK not in printed and "in place of" not in printed


def test_seconds_of_a_trial_that_was_not_timed_are_never_shown(shim, tmp_path):
    write_pool(tmp_path / "logs", timed=False)
    why = "Steps are scored in place of seconds, since 2 of 4 trials used a compile cache"
    flags = ("logs", "--baseline=base", "--output_dir=out")
    printed = shim("score", *flags) + shim("report", *flags, "--formats=md")
    assert printed.count(why) == 2 and why in Path("logs/report.html").read_text("utf-8")
    texts = [printed, *(path.read_text("utf-8") for path in Path("out").iterdir())]
    lines = [line for text in texts for line in text.splitlines() if "mine" in line]
    assert any("not timed" in line for line in lines)
    assert not any(SECONDS in line for line in lines)
    report = api.report("logs")
    assert {row["steps_to_target"] for row in report.rows} == {100}
    assert report.plot("validation").figure.axes[0].get_xlabel() == "steps"
    assert why not in shim("score", "logs", "--by=steps")


@pytest.mark.parametrize("function", ["score", "report"])
def test_asking_for_those_seconds_is_refused_with_the_fix(tmp_path, function):
    write_pool(tmp_path, timed=False)
    with pytest.raises(ShimError, match="--by=steps, or run the trials with --timed"):
        getattr(api, function)(tmp_path, by="time")


def test_what_records_a_trials_origin_is_not_stray(shim, tmp_path):
    write_pool(tmp_path)
    (tmp_path / ".lock").touch()
    folder = tmp_path / "mine/study_0/own_jax/trial_1"
    (folder / "source").mkdir()
    (folder / "source/mine.py").touch()
    (folder / "origin.json").write_text("{}")
    assert "Warning" not in shim("score", ".", "--strict")
