"""The parent process: Hydra, validation and starting ranks. It imports no transformers."""
