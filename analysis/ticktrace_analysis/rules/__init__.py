"""One module for each cause. `diagnosis` runs them in order."""
