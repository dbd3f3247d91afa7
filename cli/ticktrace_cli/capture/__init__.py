"""Asks running jobs to profile some steps: for `ticktrace capture`, and automatically."""
