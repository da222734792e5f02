"""Plans, runs, stores and launches trials. It is internal: use the commands or `api`."""
