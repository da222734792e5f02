"""The `algoperf-shim` command: argument handling and display."""
