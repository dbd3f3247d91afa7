"""Sums up each step of each stream as one row, for the pipeline and for readers of the store."""
