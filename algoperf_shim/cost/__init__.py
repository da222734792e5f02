"""Estimates and measures what a submission costs on the official workloads."""
