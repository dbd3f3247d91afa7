"""Internal. The `ticktrace` command: settings, wiring and views."""
