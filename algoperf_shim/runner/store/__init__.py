"""Stores and reads trials: their folders, logs, checkpoints and identities."""
