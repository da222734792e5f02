"""Tools for the author of a submission."""
