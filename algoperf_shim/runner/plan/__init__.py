"""What to run: submissions, their settings and their search spaces."""
