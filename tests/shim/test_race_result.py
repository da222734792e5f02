import itertools
import math
import subprocess
import sys
from html.parser import HTMLParser

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from matplotlib.text import Text

from algoperf_shim.api.race_result import race_of
from algoperf_shim.errors import ShimError
from algoperf_shim.results.speedups import ALL_WORKLOADS

from ..support import read_csv
from .test_envelopes import ANY, ORDINARY, envelope_of, exact

GAINS = {"nadamw": 1, "muon": 1.5, "sprint": 1.3, "kl_soap": 1.8, "normuon": 1.55, "mine": 0.8}
DECODERS = {
    f"decoder_{width}_batch_{size}": {"family": "decoder", "width": width, "batch_size": size}
    for width in (64, 128)
    for size in (16, 128)
}
OTHERS = ["lm", "wmt", "vit", "resnet", "fastmri", "ogbg", "deepspeech", "conformer", "criteo1tb"]
WORKLOADS = DECODERS | {f"small_{name}": {} for name in OTHERS}
NOTE = "tuned on other code"


def made_up(*, entries, workloads):
    """Returns envelopes with the speed-ups in GAINS. Muon has a note, and sprint is untuned."""
    rng, envelopes = np.random.default_rng(0), []
    for place, (workload, fields) in enumerate(list(WORKLOADS.items())[:workloads]):
        for entry, gain in list(GAINS.items())[:entries]:
            curve = (gain * np.array([1, 2, 4])) ** -0.5
            losses = 2.0 ** (1 - place % 7) * (1 + curve + 0.005 * rng.normal(size=(5, 3)))
            envelope = envelope_of(
                losses.tolist(),
                examples=[3200 * (place + 1) ** 2 * factor for factor in (1, 2, 4)],
                entry=entry,
                workload=workload,
                mode="untuned" if entry == "sprint" else "tuned",
                note=NOTE if entry == "muon" else "",
                **fields,
            )
            sweep = [
                (0.0002 * gain**4 * 2**rung, losses[0, -1] + 0.02 * (rung - 2 - place % 2) ** 2)
                for rung in range(6)
            ]
            sweep.append((2 * sweep[-1][0], None))
            envelopes.append(with_last_budget(envelope, learning_rate_sweep=sweep))
    return envelopes


def with_last_budget(envelope, **fields):
    last = msgspec.structs.replace(envelope.budgets[-1], **fields)
    return msgspec.structs.replace(envelope, budgets=[*envelope.budgets[:-1], last])


def duel(entry, **fields):
    rival = exact("steep power law", entry="theirs", **fields)
    return race_of([entry, rival], baseline="theirs", folder="race")


@pytest.fixture(scope="module")
def race():
    return race_of(made_up(entries=3, workloads=4), baseline="nadamw", folder="my_race")


def test_there_is_a_row_for_each_entry_rival_and_workload_and_for_the_mean(race):
    frame = race.to_frame().set_index(["entry", "rival", "workload"])
    assert len(frame) == 3 * 2 * (4 + 1)
    for (entry, rival, _), row in frame.iterrows():
        assert row.speedup == pytest.approx(GAINS[entry] / GAINS[rival], rel=0.04)
        assert row.verdict == ("faster" if GAINS[entry] > GAINS[rival] else "slower")
    assert frame.loc["muon", "nadamw", ALL_WORKLOADS].workloads == 4
    one = frame.loc["muon", "nadamw", "decoder_64_batch_16"]
    assert (one.budget_1_speedup, one.budget_3_bound) == (pytest.approx(1.5, rel=0.04), ">")


def test_the_main_table_has_the_workloads_the_mean_and_each_entrys_mode(race):
    header, rows = race.tables["speedups"]
    assert header == ["workload", "nadamw (baseline)", "muon", "sprint"]
    assert [row[0] for row in rows] == [*DECODERS, "geometric mean of 4", "mode", "note"]
    mean = next(r for r in race.rows if (r["entry"], r["workload"]) == ("muon", ALL_WORKLOADS))
    assert rows[4][2] == "{speedup:.2f}× ({interval_low:.2f} to {interval_high:.2f})".format(**mean)
    assert rows[5][1:] == ["tuned", "tuned", "untuned"]


def test_a_note_shows_in_every_table_and_chart(race):
    assert len(race.charts) == 3
    for table in race.tables.values():
        assert any(NOTE in cell for row in table.rows for cell in row)
    for name in race.charts:
        texts = race.plot(name).figure.findobj(Text)
        assert any(NOTE in text.get_text().replace("\n", " ") for text in texts), name


def test_only_tuned_entries_have_a_learning_rate_panel(race):
    plot = race.plot("loss_against_learning_rate_decoder")
    assert set(plot.numbers.entry) == {"nadamw", "muon"}
    assert len(plot.figure.axes) == 2


def test_a_bound_is_marked_in_its_cell_in_the_mean_and_in_the_notes():
    race = duel(exact("steep power law", gain=9))
    assert [row[2] for row in race.tables["speedups"].rows[:2]] == ["> 4.00×", "> 4.00× †"]
    assert "The speed-up of ours over theirs is only a bound on lm." in race.notes


def test_divergences_and_edges_are_named():
    entry = with_last_budget(
        exact("steep power law"), losses=[0.35, None, 0.35], edges=["learning_rate"]
    )
    race = duel(entry)
    assert "On lm, ours diverged or crashed in 1 of 3 runs of 400 steps." in race.notes
    assert any("edge of what was tried for learning_rate" in note for note in race.notes)
    assert race.tables["speedups"].rows[0][2].endswith("*")
    assert race.tables["configurations"].rows[-1][-1] == "learning_rate"
    assert "ours diverged or crashed" in race.rows[0]["notes"]


def test_a_disagreement_of_loss_and_metric_is_said():
    losses, errors = (exact("steep power law", gain=gain).values("losses") for gain in (2, 0.5))
    race = duel(envelope_of(losses, metrics=errors, metric="wer"), metric="wer")
    assert race.tables["metric_speedups"].rows[0] == ["lm (wer)", "1.00×", "0.50× (0.50 to 0.50)"]
    assert any(note.startswith("On lm, the loss and the metric disagree") for note in race.notes)


def test_a_lead_that_changes_and_a_curve_that_stops_falling_are_named():
    race = duel(envelope_of([[0.6, 0.6, 0.6]] * 3))
    assert any(note.endswith("ours over theirs is 2.00×, 1.00× and 0.50×.") for note in race.notes)
    assert sum("does no better with its largest budget" in note for note in race.notes) == 1


def test_a_mean_says_so_if_it_lacks_a_workload():
    race = race_of(made_up(entries=2, workloads=3)[:-1], baseline="nadamw", folder="race")
    missing, mean = (row[2] for row in race.tables["speedups"].rows[2:4])
    assert missing == "-"
    assert mean.endswith("on 2 of 3")


def test_mistakes_are_explained(race, tmp_path):
    with pytest.raises(ShimError, match="Its entries are nadamw, muon, sprint"):
        race_of(race.envelopes, baseline="adam", folder="race")
    with pytest.raises(ShimError, match="entered twice"):
        race_of(race.envelopes * 2, baseline="nadamw", folder="race")
    with pytest.raises(ShimError, match="The charts are loss_against_budget"):
        race.plot("loss")
    with pytest.raises(ShimError, match="no format 'jpg'"):
        race.save(tmp_path, formats=["jpg"])


def test_names_stay_text_in_every_file(tmp_path):
    name = r"=<script>$\bad{&_"
    envelopes = [
        msgspec.structs.replace(e, entry=name + e.entry, workload=name + e.workload, family="../x")
        for e in made_up(entries=2, workloads=1)
    ]
    race = race_of(envelopes, baseline=name + "nadamw", folder=name)
    count = race.save(tmp_path, formats=["pdf", "svg", "png", "tex", "md"])
    assert count == len(list(tmp_path.iterdir())) == 3 + 2 * 4 + 2
    assert read_csv(tmp_path / "race.csv")[0]["entry"].startswith("'=")
    assert r"\bad" not in (tmp_path / "speedups.tex").read_text()

    race.write_page(tmp_path / "race.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "race.html").read_text() + race._repr_html_())
    assert (tags.count("script"), tags.count("svg"), tags.count("table")) == (0, 1, 5)
    assert name + "muon" in texts


@settings(max_examples=15)
@given(ORDINARY | ANY, ORDINARY | ANY)
def test_any_losses_give_tables_without_nan(entry, rival):
    rival = msgspec.structs.replace(rival, entry="theirs")
    race = race_of([entry, rival], baseline="theirs", folder="race")
    cells = [cell for table in race.tables.values() for row in table.rows for cell in row]
    assert not any("nan" in cell for cell in cells)
    assert all(math.isfinite(row["speedup"]) for row in race.rows)


def test_an_exploded_loss_does_not_flatten_the_other_curves():
    race = duel(with_last_budget(exact("steep power law"), losses=[0.3, 1e30, None]))
    low, high = race.plot().figure.axes[0].get_ylim()
    assert 0 < low < 0.35 and 1.1 < high < 2


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(("entries", "workloads"), [(1, 1), (2, 3), (6, 2), (6, 13)])
def test_no_labels_overlap_or_leave_the_figure(entries, workloads):
    race = race_of(made_up(entries=entries, workloads=workloads), baseline="nadamw", folder="race")
    for name in race.charts:
        figure = race.plot(name).figure
        figure.draw_without_rendering()
        labels = list(figure.legends[0].get_texts())
        for axes in figure.axes:
            labels += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.get_xticklabels()]
            low, high = axes.get_ylim()
            labels += [t for t in axes.get_yticklabels() if low <= t.get_position()[1] <= high]
        boxes = [(t.get_text(), t.get_window_extent()) for t in labels if t.get_text()]
        for (first, box), (second, other) in itertools.combinations(boxes, 2):
            assert not box.overlaps(other), (name, first, second)
        for text, box in boxes:
            assert figure.bbox.count_contains(box.corners()) == 4, (name, text)


@pytest.mark.slow
@pytest.mark.once
def test_the_result_needs_no_jax():
    modules = "algoperf_shim.api.race_result, algoperf_shim.results.race_charts"
    code = f"import sys, {modules}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
