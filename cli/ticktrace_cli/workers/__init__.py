"""Makes the pipeline's workers, supervises them and serves their metrics."""
