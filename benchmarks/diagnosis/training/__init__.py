"""The training script. It runs on the Python that has PyTorch, and names no tracer."""
