"""What a trial keeps so that its code can be found again: sources, versions and a git commit."""

import dataclasses
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from submissions import __version__

from ...files import atomic_write, write_json
from .versions import Code


@dataclasses.dataclass(frozen=True)
class Origin:
    """An origin records the release, the git commit and the user's source files of a trial."""

    package_version: str
    git_commit: str | None  # It ends in "-dirty" if tracked files had changed.
    sources: Mapping[str, bytes]  # By their names in the trial's folder.

    def write(self, folder: Path, suffix: str = "") -> None:
        """Writes `origin.json` and `source/`, whose names may get a suffix."""
        for name, text in self.sources.items():
            path = folder / f"source{suffix}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(text)
        facts = {"package_version": self.package_version, "git_commit": self.git_commit}
        write_json(folder / f"origin{suffix}.json", facts | {"sources": list(self.sources)})


def origin_of(code: Code) -> Origin:
    """Returns the origin of a submission's code.

    The commit is that of the submission's repository, or else of the working folder's.
    """
    files = [Path(name) for name in code.sources if Path(name).is_file()]
    home = Path(os.path.commonpath([file.parent for file in files])) if files else Path.cwd()
    sources = {}
    for name, text in code.sources.items():
        if Path(name) in files:
            sources[Path(name).relative_to(home).as_posix()] = text
        else:
            sources[f"cell_{re.sub(r'[^0-9A-Za-z]+', '_', Path(name).stem).strip('_')}.py"] = text
    commit = _git_commit(home) or _git_commit(Path.cwd())
    return Origin(__version__, commit, sources)


def _git_commit(folder: Path) -> str | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()
