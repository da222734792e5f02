"""The release's version, which every checkpoint, log and exported entry records."""

__version__ = "0.4.0"
