"""Internal. The log, on Kafka or on SQLite, and the loop that runs a stage on it."""
