"""Internal. The stateless stages between `raw` and `timeline`."""
