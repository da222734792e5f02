"""A light stand-in for the official AlgoPerf harness: no TensorFlow, no PyTorch."""

from submissions import __version__

__all__ = ["__version__"]
