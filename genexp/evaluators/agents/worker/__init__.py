"""What runs in the worker process, beside Inspect. It imports no torch."""
