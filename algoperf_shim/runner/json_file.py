"""Reads a JSON file that a person wrote, and says what is wrong with it in their terms."""

import json
import math
import re
from pathlib import Path

from ..errors import ShimError
from ..files import JsonObject

MAX_BYTES = 1 << 20

_HABITS = (
    (r"```", "Remove the Markdown fence around the JSON."),
    (r",\s*[}\]]", "Remove the comma before the closing bracket."),
    (r"//|/\*|#", "JSON has no comments; remove them."),
    (r"['“”‘’]", 'Use straight double quotes (").'),  # noqa: RUF001
    (r"\b(True|False|None)\b", "Write true, false and null in lower case."),
    (r"(?<!\d)\.\d|\d\.(?!\d)", "A number needs a digit on each side of its point, as in 0.5."),
)


def read_user_json(path: Path) -> object:
    """Accepts UTF-8, -16 and -32, with or without a byte-order mark, and any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShimError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ShimError(f"{path} is over the limit of 1 MiB. Use ranges in place of many points.")
    try:
        # Text pasted from a web page may be indented with no-break spaces.
        text = data.decode(json.detect_encoding(data)).replace("\xa0", " ")
        if not text.strip():
            raise ValueError('it is empty. Write at least one point: {"learning_rate": 0.001}')
        return json.loads(text, object_pairs_hook=_object)
    except UnicodeDecodeError:
        raise ShimError(f"{path} is not text in a Unicode encoding. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.doc.rfind(",", 0, error.pos), error.pos - 40, 0) : error.pos + 8]
        fix = next(
            (fix for habit, fix in _HABITS if re.search(habit, near)), "Correct the JSON there."
        )
        where = f"line {error.lineno}, column {error.colno}"
        raise ShimError(f"{path}, {where}: {error.msg}. {fix}") from None
    except RecursionError:
        raise ShimError(f"{path}: its brackets nest too deeply to be a search space.") from None
    except ValueError as error:
        raise ShimError(f"{path}: {error}.") from None


def _object(pairs: list[tuple[str, object]]) -> JsonObject:
    result: JsonObject = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object. Keep one")
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, float) and not math.isfinite(item):
                raise ValueError(f"{key!r} is not a finite number. Write one, or null for none")
        result[key] = value
    return result
