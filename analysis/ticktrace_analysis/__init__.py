"""Internal. Tables and heartbeats in, summaries out."""
