"""Internal. The stages between `raw` and the sinks. They keep no state outside the log."""
