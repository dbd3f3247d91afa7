"""Internal. The stages between `raw` and `timeline`. They keep no state outside the log."""
