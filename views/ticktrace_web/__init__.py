"""Internal. `ticktrace web`: the list of jobs, reports and traces, read-only, in a browser."""
