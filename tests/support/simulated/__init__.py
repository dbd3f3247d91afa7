"""Simulated jobs with planted faults, for the tests of the timing rules."""
