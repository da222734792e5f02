"""Turns options, submissions and search spaces into the trials to run."""
