"""Large simulated jobs with noise and planted faults, for testing the rules."""
