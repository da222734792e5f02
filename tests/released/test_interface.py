"""A program written against any release still finds its names, arguments, flags and keys."""

import json
from pathlib import Path

import pytest

from . import interface

RELEASES = sorted(Path(__file__).parent.glob("*/interface.jsonl"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)


def released(release, part):
    rows = map(json.loads, release.read_text().splitlines())
    found = {key: value for name, key, value in rows if name == part}
    assert found
    return found


def still_takes(then, now, is_settings):
    """Whether every old call is still valid and, but for settings, has the same defaults."""

    def positional(arguments):
        return [name for name, kind, _ in arguments if kind.startswith("POSITIONAL")]

    old, new = ({name: default for name, _, default in arguments} for arguments in (then, now))
    return (
        positional(now)[: len(positional(then))] == positional(then)
        and old.keys() <= new.keys()
        and all(is_settings or old[name] in ("required", new[name]) for name in old)
        and all(new[name] != "required" for name, kind, _ in now if is_new(name, kind, old))
    )


def is_new(name, kind, old):
    return name not in old and not kind.startswith("VAR_")


def test_names_and_arguments(release):
    then, now = released(release, "names"), interface.names()
    assert sorted(then.keys() - now.keys()) == []
    changed = [
        name
        for name, arguments in then.items()
        if arguments and not still_takes(arguments, now[name], name.endswith("Settings"))
    ]
    assert changed == []


def test_flags_and_their_defaults(release):
    now = interface.command_flags()
    for command, flags in released(release, "flags").items():
        assert {name: now[command].get(name, "gone") for name in flags} == flags


def test_hyperparameter_keys(release):
    now = interface.keys()
    for name, keys in released(release, "keys").items():
        assert set(keys) <= set(now[name]), name
