"""Moves the checkpoints of earlier releases into the current layout."""
