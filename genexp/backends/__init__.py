"""What answers an evaluator's requests: the protocol, and the local model with its fast and plain paths."""
