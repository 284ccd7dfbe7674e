"""The evaluator interface and the session that runs evaluators across ranks."""
