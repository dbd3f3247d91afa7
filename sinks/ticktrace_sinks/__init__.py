"""Internal. The ends of `timeline`: the store with its trace files, and Prometheus."""
