"""Summaries, comparisons and reports of saved runs. None of them loads a model.

They read run folders. To compute a confidence interval that a run didn't save, they rebuild the evaluator from the
run's config, and a report reads the images that the samples name.
"""
