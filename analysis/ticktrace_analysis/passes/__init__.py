"""The passes of a diagnosis, in their order: detect, suppress, explain, cost and render."""
