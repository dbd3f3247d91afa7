"""What a shipper leaves in its ring folder to say why it is not shipping."""

from contextlib import suppress
from pathlib import Path

from ticktrace._shared import ring_folder


def note_outage(folder: Path, cause: str | None) -> None:
    """Tells `run` and `doctor` why the shipper cannot reach the log, or with None that it can."""
    with suppress(OSError):
        if cause is None:
            (folder / ring_folder.SHIPPER_OUTAGE).unlink()
            return
        with open(ring_folder.open_private(str(folder), ring_folder.SHIPPER_OUTAGE), "wb") as file:
            file.write(cause.encode(errors="replace"))
            file.truncate()


def outage_cause(folder: Path) -> str:
    """Returns why the folder's shipper cannot reach the log, or "" if it has noted no outage."""
    with suppress(OSError):
        return (folder / ring_folder.SHIPPER_OUTAGE).read_text(errors="replace")
    return ""


def last_log_line(folder: Path) -> str:
    """Returns the last line that a shipper which the library started has logged, or ""."""
    with suppress(OSError, IndexError):
        return (folder / ring_folder.SHIPPER_LOG).read_text(errors="replace").splitlines()[-1]
    return ""
