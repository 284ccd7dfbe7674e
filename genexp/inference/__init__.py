"""Getting predictions from a model, however its weights are held."""
