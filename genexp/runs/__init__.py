"""A run on disk: its config, folder and checkpoints."""
