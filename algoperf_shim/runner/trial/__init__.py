"""One trial: the timed loop, and its calls to the submission."""
