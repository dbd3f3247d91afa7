"""Internal. Moves events from the rings of one folder to `raw`."""
