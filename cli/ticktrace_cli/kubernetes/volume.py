"""The in-memory volume that a pod's containers share: the library, and the rings."""

import shutil
from importlib.metadata import distribution
from pathlib import Path

from ticktrace_settings.settings import HOOK_PATH

MOUNT = "/run/ticktrace"
RINGS = "rings"
HOOK = "library/ticktrace/_hook"


def prepare(folder: Path) -> None:
    """Copies the library into the volume, and makes the ring folder.

    Both are open to all: the trainer may run as any user, and only this pod can reach them.
    """
    library = (folder / HOOK).parent
    rings = folder / RINGS
    if rings.exists():  # The pod has started again, and the trainer has added files of its own.
        return
    shutil.copytree(Path(HOOK_PATH).parent, library, dirs_exist_ok=True)
    # The reader of a GPU runs in the trainer's container, whose image may lack this.
    shutil.copy(str(distribution("nvidia-ml-py").locate_file("pynvml.py")), library.parent)
    for path in (library.parent, *library.parent.rglob("*")):
        path.chmod(0o755)
    rings.mkdir()
    rings.chmod(0o777)
