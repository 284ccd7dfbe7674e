"""The arithmetic of the metrics, as pure functions that know nothing of models, ranks or runs."""
