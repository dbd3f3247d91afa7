"""`make bench`. Every figure is CPU time, and the output of the work is checked."""
