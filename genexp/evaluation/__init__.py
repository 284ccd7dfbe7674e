"""The evaluator interface and the engine that runs it across ranks."""
