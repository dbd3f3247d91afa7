"""Capture requests, from the control topic, a watched file or a dyno daemon, to the trainers."""
