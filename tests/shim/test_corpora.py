"""The decoder on a user's text, and on the dictionary."""

import copy
import dataclasses
import gzip
import pickle

import jax
import numpy as np
import pytest

from algoperf_shim import workloads
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import builtin, data_digest, load_workload, name_of, reference_of
from algoperf_shim.workloads.batches import size_of
from algoperf_shim.workloads.corpora import dictionary
from algoperf_shim.workloads.corpora.text_files import read_text

KEY = jax.random.PRNGKey(0)
TEXT = "".join(f"{number:05} Größe, 大きさ, размер 🙂\n" for number in range(1000))


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "my notes.txt").write_bytes(TEXT.encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(notes, encoding, line_end):
    notes.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(notes) == TEXT.encode()


def test_a_folder_names_what_it_leaves_out(tmp_path, caplog):
    contents = {
        "b/inner.md": b"second\n",
        "a.txt": b"first",
        "c.txt": b"second\r\n",
        "empty.txt": b"",
        ".git/config": b"hidden",
        ".notes": b"hidden",
        "picture.png": b"\x89PNG\r\n",
        "late.bin": b"x" * 2**21 + b"\0",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path) == b"first\nsecond\n"
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [
        ".git, .notes.",
        "late.bin, picture.png.",
        "c.txt.",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds 0 bytes"),
        (b"short\n" * 100, "holds 600 bytes.* at least 25,000"),
        (gzip.compress(TEXT.encode()), "Save it as plain UTF-8"),
        ("Größe ".encode("cp1252") * 9000, "Save it as plain UTF-8"),
    ],
    ids=["empty", "short", "gzip", "cp1252"],
)
def test_what_cannot_be_trained_on_is_refused(notes, content, message):
    notes.write_bytes(content)
    with pytest.raises(ShimError, match=message):
        load_workload(f"small_lm:text={notes}")


@pytest.mark.parametrize("size", [25_000, 25_031, 100_000])
def test_each_byte_is_in_one_split_and_validation_comes_from_all_over(notes, size):
    workload = builtin("small_lm", text=notes)
    splits = workload._cut(np.arange(size), passage_length=8)
    positions = np.concatenate([split["tokens"].ravel() for split in splits.values()])
    assert sorted(positions) == list(range(size - size % 33))
    assert (size_of(splits["validation"]), size_of(splits["test"])) == (128, 16)
    assert len(np.unique(splits["validation"]["tokens"] * 8 // size)) == 8


def test_batches_are_the_text_and_its_next_bytes(notes):
    workload = builtin("small_lm", text=notes)
    batch = next(workload._build_input_queue(KEY, "train", "", 8))
    for inputs, targets in zip(batch["inputs"].tolist(), batch["targets"].tolist(), strict=True):
        assert inputs[1:] == targets[:-1] and bytes(inputs + targets[-1:]) in TEXT.encode()
    layouts = [
        {name: (x.shape, x.dtype) for name, x in own.items()}
        for own in (batch, workload.example_batch(8))
    ]
    assert layouts[0] == layouts[1] and batch["inputs"].max() >= 128
    held_out = workload._build_input_queue(KEY, "validation", "", 100)
    assert sum(batch["weights"].sum() for batch in held_out) == 128 * 32
    assert workload.num_train_examples == len(TEXT.encode()) // 33 - 144


def test_the_workload_follows_its_text(notes, monkeypatch):
    monkeypatch.chdir(notes.parent)
    workload = builtin("small_lm", text=notes.name, width=32)
    assert name_of(workload) == "small_lm_width32_text_my_notes"
    assert workload.family == "small_lm_text_my_notes"
    assert reference_of(workload) == f"small_lm:width=32:text={notes}"
    assert len(pickle.dumps(workload)) < 2000
    before = data_digest(workload, None)
    notes.write_bytes(TEXT.encode("utf-16"))
    assert data_digest(workload, None) == before
    notes.write_bytes(TEXT.replace("00500", "0050x").encode())
    twins = (copy.copy(workload), pickle.loads(pickle.dumps(workload)), workload)
    (after,) = {data_digest(twin, None) for twin in twins}
    assert after != before


def loaded(name):
    workload = builtin(name)
    try:
        workload.splits("")
    except ShimError as error:  # It comes from a system package.
        pytest.skip(str(error))
    return workload


@pytest.mark.slow
@pytest.mark.once
def test_the_four_cases_read_the_same_examples_and_none_twice():
    orders = []
    for name in workloads.GROUPS["one_pass"]:
        workload = loaded(name)
        assert name == f"dictionary_lm_{workload.width}_batch{workload.chosen_batch_size}"
        assert workload.max_global_steps == workload.step_hint and not workload.baseline
        train = workload.splits("")["train"]
        assert size_of(train) == workload.num_train_examples
        positions = np.arange(size_of(train))
        train["tokens"] = np.broadcast_to(positions[:, None], train["tokens"].shape)
        queue = workload._build_input_queue(KEY, "train", "", workload.chosen_batch_size)
        batches = [next(queue)["inputs"][:, 0] for _ in range(workload.step_hint)]
        orders.append(tuple(np.concatenate(batches)))
    (order,) = set(orders)
    assert len(order) == len(set(order)) == 25_600


def test_the_dictionarys_validation_text_is_ascii_without_runs_of_blanks():
    tokens = loaded("dictionary_lm_32_batch8").splits("")["validation"]["tokens"]
    assert tokens.shape == (512, 33) and tokens.max() < 128
    assert not any(b"  " in bytes(row) for row in tokens)


def test_without_the_dictionary_the_error_names_its_package(tmp_path, monkeypatch, shim):
    file = dataclasses.replace(dictionary.DictionaryLm.files[0], system_dir=str(tmp_path / "none"))
    monkeypatch.setattr(dictionary.DictionaryLm, "files", (file,))
    with pytest.raises(ShimError, match=r"is missing\. Install .* dict-gcide, .*--data_dir"):
        builtin("dictionary_lm_64_batch8").splits("")
    (tmp_path / file.name).write_text("another file")
    assert "is damaged" in shim("fetch", "one_pass", f"--data_dir={tmp_path}", status=2)
    assert workloads.files_to_fetch(["dictionary_lm_32_batch8:depth=3"]) == [file]
    every = {file.folder for file in workloads.files_to_fetch([])}
    assert "mnist" in every and file.folder not in every
