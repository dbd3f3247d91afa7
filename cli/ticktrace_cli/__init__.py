"""Internal. The `ticktrace` command, and what only it does: running workers and jobs."""
