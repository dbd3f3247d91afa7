"""`make bench-diagnosis`: plants faults in real PyTorch jobs, and scores what `report` says.

Nothing here imports ticktrace or knows how its rules work. Keep it so: a fault is sized from the
healthy job's own figures, and never from what a report says about it.
"""
