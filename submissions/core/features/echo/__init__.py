"""Data echoing: fills the time that a slow loader leaves with steps on earlier examples."""

from .source import Echo

__all__ = ["Echo"]
