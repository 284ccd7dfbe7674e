"""The built-in evaluators. Importing them loads neither torch nor transformers."""
