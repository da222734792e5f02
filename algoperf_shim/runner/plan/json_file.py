"""Reads a JSON file that a person wrote."""

import json
import math
from pathlib import Path

from ...errors import ShimError
from ...files import JsonObject

MAX_BYTES = 1 << 20
_RULES = (
    'JSON takes straight double quotes ("), true, false and null in lower case, '
    "and a digit on each side of a decimal point. It has no comments, no Markdown fence, and no "
    "comma before a closing bracket."
)


def read_user_json(path: Path) -> object:
    """Returns a JSON file's content, or raises a `ShimError` that says how to correct it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is over the limit of 1 MiB. Use ranges in place of a long list")
        # Text pasted from a web page may be indented with no-break spaces.
        if not (text := data.decode(json.detect_encoding(data)).replace("\xa0", " ")).strip():
            raise ValueError('it is empty. Write a configuration: {"learning_rate": 0.001}')
        return json.loads(text, object_pairs_hook=_object)
    except OSError as error:
        raise ShimError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ShimError(f"{path} is not text in a Unicode encoding. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        where, found = f"line {error.lineno}, column {error.colno}", error.doc[error.pos :][:12]
        raise ShimError(f"{path}, {where}: {error.msg}, at {found!r}. {_RULES}") from None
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
