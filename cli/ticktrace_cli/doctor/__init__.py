"""`ticktrace doctor`: follows a tiny job through the pipeline, and names the hop that fails."""
