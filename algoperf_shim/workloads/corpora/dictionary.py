"""One pass over the GNU Collaborative International Dictionary of English (GCIDE)."""

import numpy as np

from ..batches import Split
from ..data import DataFile, unpacked
from ..suite import set_targets
from .byte_decoder import ByteDecoder

_FIRST_ENTRY = rb"0 \0\ adj."
_VOCABULARY = 128  # The text is ASCII, but for a few stray bytes.


def _entries(data: bytes) -> bytes:
    """Leaves out the preface, which holds the date on which the package was built."""
    text = unpacked(data)
    return text[max(text.find(_FIRST_ENTRY), 0) :]


def _without_runs_of_blanks(text: np.ndarray) -> np.ndarray:
    """Keeps one blank of each run. The file indents nearly every line."""
    is_blank = text == ord(" ")
    is_kept = np.ones(len(text), bool)
    is_kept[1:] = ~(is_blank[1:] & is_blank[:-1])
    return text[is_kept]


class DictionaryLm(ByteDecoder):
    """The decoder at width 32 and batch size 8, on dictionary text that it never sees twice."""

    files = (
        DataFile(
            folder="gcide",
            name="gcide.dict.dz",
            url=None,
            sha256="1883dcd966e0c9cc4974347c0da7416728c1c250c8ea5a5065dfa07a0a08b9db",
            content=_entries,
            system_dir="/usr/share/dictd",
            package="dict-gcide",
        ),
    )
    model = ByteDecoder.model.clone(width=32, vocabulary=_VOCABULARY)
    family, target_metric_name = "dictionary_lm", "loss"
    # A run draws from the whole dictionary, so that a longer one is still a single pass.
    num_train_examples = 1_081_659
    num_validation_examples, eval_batch_size = 512, 64
    chosen_batch_size = default_batch_size = 8
    step_hint = max_global_steps = 3200
    eval_period_steps = 160

    def _load(self, *contents: bytes) -> dict[str, Split]:
        text = _without_runs_of_blanks(np.frombuffer(contents[0], np.uint8))
        return self._cut(np.minimum(text, _VOCABULARY - 1, out=text), passage_length=1)


class _LargeBatch(DictionaryLm):
    """The dictionary decoder at width 32 and batch size 64."""

    chosen_batch_size = default_batch_size = 64
    step_hint = max_global_steps = 400
    eval_period_steps = 20


class _Wide(DictionaryLm):
    """The dictionary decoder at width 64 and batch size 8."""

    model = DictionaryLm.model.clone(width=64)


class _WideLargeBatch(_LargeBatch):
    """The dictionary decoder at width 64 and batch size 64."""

    model = _Wide.model


def case_name(width: int, batch_size: int) -> str:
    """Returns the name of the dictionary workload of this width and batch size."""
    return f"{DictionaryLm.family}_{width}_batch{batch_size}"


CASES = {
    case_name(width=cls.model.width, batch_size=cls.chosen_batch_size): cls
    for cls in (DictionaryLm, _LargeBatch, _Wide, _WideLargeBatch)
}
GROUPS = {"one_pass": list(CASES)}
set_targets(DictionaryLm, name=DictionaryLm.family)  # It has none, and must not inherit small_lm's.
