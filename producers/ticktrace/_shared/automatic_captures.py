"""What tells a capture that a finding has set off from one that a person has asked for."""

ID_PREFIX = "auto/"  # of its requests
STEP_MARK = "automatic capture"  # in each step that it records, which diagnosis then leaves out
START_SPAN = "start capture"
