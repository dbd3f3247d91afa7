"""Internal. Turns a job's events and heartbeats into findings.

`model` holds an attempt as arrays, `rules` detect faults in it, and `diagnosis` runs the passes
that turn those into findings. `live` does the same for jobs that are still running.
"""
