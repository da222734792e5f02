"""Data files, downloads from a server on loopback, and batches."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import threading
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.cache import CACHE_VARIABLE
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import audio, digits
from algoperf_shim.workloads.batches import ShuffledQueue, in_order
from algoperf_shim.workloads.data import DataFile, plain_text

CONTENT = b"first\nsecond\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served.gz").write_bytes(gzip.compress(CONTENT))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/served.gz"
        yield DataFile("set", "x.gz", url, hashlib.sha256(CONTENT).hexdigest())
        server.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_replaced(file, tmp_path):
    assert file.read(None) == CONTENT
    (tmp_path / "cache/set/x.gz").write_bytes(gzip.compress(CONTENT)[:-5])
    assert file.read(None) == CONTENT
    (tmp_path / "served.gz").unlink()
    assert file.read(None) == CONTENT


def test_a_failed_download_leaves_nothing_and_says_what_to_do(file, tmp_path):
    (tmp_path / "served.gz").write_text("<html>Please sign in")
    with pytest.raises(ShimError, match=r"wrong checksum.*--data_dir"):
        file.read(None)
    (tmp_path / "served.gz").unlink()
    with pytest.raises(ShimError, match=r"answers 404 .*--data_dir"):
        file.read(None)
    assert not list((tmp_path / "cache/set").iterdir())


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_and_its_status_is_named(file, monkeypatch, status):
    refusals, serve = [], http.server.SimpleHTTPRequestHandler.do_GET

    def answer(handler):
        if not refusals:
            return serve(handler)
        handler.send_response(refusals.pop())
        handler.send_header("Retry-After", "0")
        handler.end_headers()

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", answer)
    refusals += [status] * 6
    with pytest.raises(ShimError, match=f"answers {status} .* Try again"):
        file.read(None)
    assert len(refusals) == 2 and file.read(None) == CONTENT


def test_the_users_folder_is_read_as_people_fill_it(file, tmp_path):
    with pytest.raises(ShimError, match="is missing"):
        file.read(str(tmp_path))
    (tmp_path / "x").write_bytes(CONTENT)  # Unpacked, and not in a folder of its own.
    assert file.read(str(tmp_path)) == CONTENT
    (tmp_path / "x").write_bytes(b"\xef\xbb\xbffirst\r\nsecond\r\n")
    assert dataclasses.replace(file, content=plain_text).read(str(tmp_path)) == CONTENT
    with pytest.raises(ShimError, match="is damaged"):
        file.read(str(tmp_path))


@given(st.integers(1, 20), st.integers(1, 30), st.integers(0, 9))
def test_each_epoch_has_each_example_once_and_seeking_equals_reading(size, batch_size, skip):
    read, sought = (ShuffledQueue({"x": np.arange(size)}, batch_size, [1], dict) for _ in range(2))
    batches = [next(read)["x"] for _ in range(10 * size)]
    assert (np.sort(np.reshape(batches, (-1, size))) == np.arange(size)).all()
    sought.seek(skip)
    assert (next(sought)["x"] == batches[skip]).all()


@given(st.integers(1, 20), st.integers(1, 30))
def test_evaluation_weighs_each_example_once(size, batch_size):
    batches = list(in_order({"x": np.arange(size)}, batch_size))
    x, weights = (np.concatenate([batch[key] for batch in batches]) for key in ("x", "weights"))
    assert (np.bincount(x, weights) == 1).all()


def test_fetch_fills_and_mends_a_folder_and_is_safe_to_repeat(file, tmp_path, shim, monkeypatch):
    gone = dataclasses.replace(file, name="gone", url=f"{file.url}.gone")
    monkeypatch.setattr(digits.Workload, "files", (gone, file))
    (tmp_path / "data/set").mkdir(parents=True)
    (tmp_path / "data/set/x.gz").write_text("damaged")
    assert "set/x.gz is ready" in shim("fetch", "digits", "--data_dir=data", status=2)
    monkeypatch.setattr(digits.Workload, "files", (file,))
    (tmp_path / "served.gz").unlink()
    assert "set/x.gz is ready" in shim("fetch", "digits", "--data_dir=data")


def test_recordings_read_alike_from_any_zip():
    def zipped(folder, names):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(f"{folder}recordings/{name}", name)
        return audio.recordings_of(buffer.getvalue())

    expected = b"0_a.wav 7\n0_a.wav1_a.wav 7\n1_a.wav"
    assert zipped("", ["0_a.wav", "1_a.wav"]) == expected
    assert (
        zipped("repository-26eb9aa/", ["1_a.wav", "__init__.py", "._0_a.wav", "0_a.wav"])
        == expected
    )
