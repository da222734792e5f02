"""What is stored: folders, logs, checkpoints, and what each trial ran."""
