"""What the PyTorch hooks add to a step and to a collective: `make bench-hooks`."""
