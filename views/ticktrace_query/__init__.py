"""Reads jobs."""
