"""What changes the store without the log: the concluder, the upkeep, `compact` and `delete`."""
