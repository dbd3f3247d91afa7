"""Internal. Where a deployment's log, store and rings are, from flags and variables."""
