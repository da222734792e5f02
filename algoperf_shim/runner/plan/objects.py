"""A submission or a workload that is given as a Python object, and not by a name or a path."""

import dataclasses
import functools
import pickle
from typing import Any

import cloudpickle

from ...errors import ShimError, summary
from ...fingerprint import Fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """Wraps a submission or workload that was given as a Python object.

    Its pickle holds the user's code as it is in this process, so that a worker runs the same.
    """

    name: str
    value: Any

    def __str__(self) -> str:
        return f"<the Python object {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.name, self._pickled)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Returns the digest of the object's code and values."""
        return Fingerprint(self.value)

    @functools.cached_property
    def _pickled(self) -> bytes:
        # A worker may be unable to import the user's modules, or would find them edited.
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [x for x in self.fingerprint.modules if x.__name__ not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(self.value)
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise ShimError(
                f"{self.name} can't be sent to a worker process ({summary(error)}). Create what "
                "can't be pickled inside the function that uses it, or pass jobs=0."
            ) from None
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _received(name: str, pickled: bytes) -> Given:
    return Given(name, pickle.loads(pickled))


Source = str | Given  # What loads a submission or a workload, in any process.


def is_description(reference: str) -> bool:
    """Returns whether a reference is the text that a log holds in place of a Python object."""
    return reference.startswith("<the Python object ")
