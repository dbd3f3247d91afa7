"""`ticktrace run`: runs a command traced, without ever changing how it ends."""
