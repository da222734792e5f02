"""The checks to make on a GPU, in four parts. Run them with `python -m benchmarks.gpu`."""
