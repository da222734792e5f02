"""A workload from a user's own model, loss and data."""
