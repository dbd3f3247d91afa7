"""Diagnosis of running jobs, from the log."""
