"""One module for each command. Each imports what is slow to load only when it runs."""
