"""The decoder on a user's text, which `small_lm` takes as its option `text`."""

from pathlib import Path

import numpy as np

from ...errors import ShimError
from ..batches import Split, size_of
from .byte_decoder import SEQUENCE_BYTES, ByteDecoder
from .text_files import files_in, read_text

_PASSAGE_LENGTH = 8  # In sequences.
_FEWEST_BYTES = 25_000  # With fewer, more than a fifth of the text would be held out.


class OwnText(ByteDecoder):
    """The decoder on the bytes of a text file, or of a folder of them."""

    files = ()
    model = ByteDecoder.model.clone(vocabulary=256)
    text: Path
    _loaded_version: object = None

    def _version(self) -> object:
        """Returns something that changes whenever a file of the text does."""
        statuses = {file: file.stat() for file in files_in(self.text)[0]}
        return {file: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in statuses.items()}

    def _load(self, *contents: bytes) -> dict[str, Split]:
        version = self._version()
        text = read_text(self.text)
        if len(text) < _FEWEST_BYTES:
            raise ShimError(
                f"{self.text} holds {len(text):,} bytes of text, which is too little to train on "
                f"and to hold out {self.num_validation_examples} sequences of {SEQUENCE_BYTES} "
                f"bytes. Give at least {_FEWEST_BYTES:,} bytes."
            )
        splits = self._cut(np.frombuffer(text, np.uint8), passage_length=_PASSAGE_LENGTH)
        self.num_train_examples = size_of(splits["train"])
        self._loaded_version = version
        return splits

    def splits(self, data_dir: str | None) -> dict[str, Split]:
        """Reads the text again if it has changed. `data_dir` plays no part."""
        if self._version() != self._loaded_version:
            self._splits.clear()
            self._eval_batches.clear()
        return super().splits(None)

    def _can_share_data(self) -> bool:
        return True  # `splits` notices a change.
