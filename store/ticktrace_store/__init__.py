"""Internal. The Parquet store, and the trace files that are made from it."""
