"""`ticktrace capture`: asks a running job to profile some steps, and writes the result."""
