"""Finds how much of the host's memory is free, within the limit of any container or job."""

import re
from collections.abc import Iterator
from pathlib import Path

_UNKNOWN = 2**30  # What is taken to be free on a system other than Linux.
# For each version of control groups: its line's controller, its folder, and its two files.
_GROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def free_bytes(root: Path = Path("/")) -> int:
    """Files that are only cached count as free."""
    available = _entry(root / "proc/meminfo", "MemAvailable:")
    return max(min([available * 1024 or _UNKNOWN, *_left_in_groups(root)]), 0)


def _left_in_groups(root: Path) -> Iterator[int]:
    """Any group above the process's own may have the limit. A container's own is its top."""
    for controller, top, limit, used in _GROUPS:
        own = re.search(
            rf"^\d+:{controller}:/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE
        )
        path = Path(own[1] if own else "")
        for folder in (root / top / part for part in (path, *path.parents)):
            if (most := _text(folder / limit).strip()).isdigit():
                # A file that is read twice becomes active. The kernel can reclaim it all the same.
                lists = ("(?:total_)?inactive_file", "(?:total_)?active_file")
                cached = sum(_entry(folder / "memory.stat", name) for name in lists)
                yield int(most) - int(_text(folder / used) or 0) + cached


def _entry(path: Path, name: str) -> int:
    return max(map(int, re.findall(rf"^{name} +(\d+)", _text(path), re.MULTILINE)), default=0)


def _text(path: Path) -> str:
    return path.read_text("utf-8") if path.is_file() else ""
