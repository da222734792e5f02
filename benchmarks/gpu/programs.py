"""Lets a CPU rehearse the form that the step takes on an accelerator."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax


@contextlib.contextmanager
def as_on_accelerator() -> Iterator[None]:
    """Makes the trials created in the block take the form that they have on an accelerator."""
    if jax.default_backend() != "cpu":
        yield
        return
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        yield
