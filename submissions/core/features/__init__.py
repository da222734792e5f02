"""Optional features. `core/optional.py` says when each is on, and only then is it imported."""
