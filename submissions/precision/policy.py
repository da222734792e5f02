"""The precision modes, and the names that they go by."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

# The dtype of the operands in the forward pass, and of the gradients in the backward pass.
_DTYPES = {
    "float32": (jnp.float32, jnp.float32),
    "bfloat16": (jnp.bfloat16, jnp.bfloat16),
    "float16": (jnp.float16, jnp.float16),
    "fp8_e4m3": (jnp.float8_e4m3fn, jnp.float8_e4m3fn),
    "fp8_hybrid": (jnp.float8_e4m3fn, jnp.float8_e5m2),
}
MODES = tuple(_DTYPES)
_SHORT_NAMES = {
    **dict.fromkeys(("f32", "fp32", "full"), "float32"),
    **dict.fromkeys(("bf16",), "bfloat16"),
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("e4m3", "float8_e4m3fn"), "fp8_e4m3"),
    **dict.fromkeys(("fp8", "hybrid"), "fp8_hybrid"),
}


def mode_name(mode: object) -> str:
    """Returns the member of `MODES` that a name, a short name or a dtype stands for."""
    name = ""
    if isinstance(mode, str):
        name = mode.strip().lower().replace("-", "_")
    elif isinstance(mode, jnp.dtype) or (isinstance(mode, type) and hasattr(mode, "dtype")):
        name = jnp.dtype(mode).name
    name = _SHORT_NAMES.get(name, name)
    if name not in MODES:
        raise ValueError(f"the precision must be one of {', '.join(MODES)}, not {mode!r}")
    return name


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a function is run in low precision.

    Attributes:
        mode: One of `MODES`. A short name such as "bf16", or a dtype, is replaced by its mode.
        cast: "operations" casts the operands of each matmul and convolution. "tree" is the usual
            recipe: it casts every floating argument and makes the results float32. That rounds
            ids stored as floats, and does nothing for a model that promotes back to float32.
    """

    mode: Any = "float32"
    cast: Literal["operations", "tree"] = "operations"

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", mode_name(self.mode))
        if self.cast not in ("operations", "tree"):
            raise ValueError(f'cast must be "operations" or "tree", not {self.cast!r}')
        if self.cast == "tree" and self.is_fp8:
            raise ValueError('fp8 needs a scale for each operand, so use cast="operations"')

    @property
    def forward_dtype(self) -> DTypeLike:
        """The dtype of the operands in the forward pass."""
        return _DTYPES[self.mode][0]

    @property
    def gradient_dtype(self) -> DTypeLike:
        """The dtype of the gradients in the backward pass."""
        return _DTYPES[self.mode][1]

    @property
    def is_fp8(self) -> bool:
        """Whether the mode is one of the two fp8 modes."""
        return self.mode.startswith("fp8")
