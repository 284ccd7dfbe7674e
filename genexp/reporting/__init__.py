"""Summaries, comparisons and reports, built from run folders alone."""
