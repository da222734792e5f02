"""The timed loop and all that it reads and writes. Internal: use the command line."""
