"""The trial: hands out the typed random keys in a state as plain data, which can be saved."""

import jax

from .state import TrainState


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class RandomKeys:
    """Optimizers such as Sophia keep a typed key, which the official checkpoints can't hold."""

    def __init__(self, initial: TrainState) -> None:
        leaves = jax.tree.leaves_with_path(initial)
        self._kinds = {path: jax.random.key_impl(leaf) for path, leaf in leaves if is_key(leaf)}

    def as_data(self, state: TrainState) -> TrainState:
        if not self._kinds:
            return state
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def as_keys(self, state: TrainState) -> TrainState:
        def typed(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            is_data = path in self._kinds and not is_key(leaf)
            return jax.random.wrap_key_data(leaf, impl=self._kinds[path]) if is_data else leaf

        return jax.tree.map_with_path(typed, state) if self._kinds else state
