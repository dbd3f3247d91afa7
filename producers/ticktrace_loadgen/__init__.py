"""Internal. `ticktrace loadgen`: a simulated cluster, whose hosts publish as shippers do."""
