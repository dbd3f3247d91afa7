"""Plants faults in real and simulated jobs, and scores what the report puts first."""
