"""Commands that send events to the log themselves, and without brokers also store them."""
