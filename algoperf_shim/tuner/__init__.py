"""The hyperparameter searches behind the commands `tune` and `race`."""
