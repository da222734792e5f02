"""Reads logs, ours or official ones, and turns them into scores and a report. No JAX."""
