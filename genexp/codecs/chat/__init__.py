"""Conversations. What genexp needs to know of a model family, it learns by rendering probes with its template."""
