"""`ticktrace hook-path`."""

from ticktrace_settings.settings import HOOK_PATH


def hook_path() -> None:
    """Print the folder that traces PyTorch and MindSpore when it is on PYTHONPATH."""
    print(HOOK_PATH)
