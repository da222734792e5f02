"""A light stand-in for the official AlgoPerf harness: no TensorFlow, no PyTorch."""
