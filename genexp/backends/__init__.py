"""Back ends answer an evaluator's requests: the model in this process, or a class of the user's own."""
