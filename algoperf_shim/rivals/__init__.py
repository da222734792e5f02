"""The measured results of tuned rivals, which `race` uses in place of running them again.

`python -m benchmarks.rivals` writes the files in this folder.
"""

import functools
from pathlib import Path
from typing import Any

import msgspec

from ..results.envelopes import Envelope

RIVALS = ("nadamw", "muon", "kl_soap")


class Rival(msgspec.Struct, kw_only=True):
    """A rival holds the measured envelopes of one submission, and what they hold for."""

    submission: str
    code: str = ""  # The digest of the submission's code, for which the results hold.
    workloads: dict[str, str] = {}  # Likewise, the digest of each workload.
    made_with: dict[str, Any] = {}  # The command, the arguments of `race`, and the versions.
    envelopes: list[Envelope] = []


def file_of(rival: str) -> Path:
    """Returns the path of a rival's file."""
    return Path(__file__).with_name(f"{rival}.json")


@functools.cache
def read_rival(rival: str) -> Rival:
    """Returns a rival's results, which are empty if the package has none."""
    if rival not in RIVALS or not file_of(rival).is_file():
        return Rival(submission=rival)
    return msgspec.json.decode(file_of(rival).read_bytes(), type=Rival)


def code_of_rival(rival: str) -> str:
    """Returns the digest of the code with which a rival was measured."""
    return read_rival(rival).code
