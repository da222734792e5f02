"""Reads a zip of 8 kHz recordings, and turns each into a log-mel spectrogram."""

import functools
import io
import wave
import zipfile
from pathlib import PurePosixPath

import numpy as np

BANDS = 24
_RATE, _WINDOW, _HOP = 8000, 256, 160


def recordings_of(archive: bytes) -> bytes:
    """Returns an archive's recordings in one fixed order and form, however they were zipped."""
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        paths = {PurePosixPath(member): member for member in file.namelist()}
        wanted = {p.name: member for p, member in paths.items() if p.match("recordings/[0-9]*.wav")}
        clips = [(name.encode(), file.read(wanted[name])) for name in sorted(wanted)]
    return b"".join(b"%s %d\n%s" % (name, len(data), data) for name, data in clips)


def read_recordings(content: bytes) -> dict[str, np.ndarray]:
    """Returns the samples by file name, from the result of `recordings_of`."""
    stream, recordings = io.BytesIO(content), {}
    while header := stream.readline():
        name, size = header.split()
        with wave.open(io.BytesIO(stream.read(int(size)))) as clip:
            recordings[name.decode()] = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
    return recordings


@functools.cache
def _mel_filters() -> np.ndarray:
    """Returns triangular filters, evenly spaced in log(1 + f / 700)."""
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / _RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return np.maximum(1 - abs(mels[:, None] - centres[1:-1]) / spacing, 0)


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Returns a log-mel spectrogram with frames of 20 ms, standardised over the clip."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, _WINDOW)[::_HOP]
    energy = np.log1p(abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2 @ _mel_filters())
    return (energy - energy.mean()) / energy.std()
