"""What developers and tests need beside the product. Not installed."""
