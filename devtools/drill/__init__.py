"""The fault drill: breaks every part of the pipeline under load, then counts what was stored."""
