"""Each framework's own profiler, for a capture."""
