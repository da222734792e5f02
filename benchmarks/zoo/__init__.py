"""Quick models that differ as real ones do. They show whether settings carry over to new models."""
