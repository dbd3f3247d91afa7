"""Small tar and zip archives, as bytes."""

import io
import tarfile
import zipfile


def tar(members, mode="w:gz"):
    """`members` has each file's bytes by its name. A `TarInfo` in their place is added as it is."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                archive.addfile(content)
            else:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    """`members` has each file's bytes by its name, or by its `ZipInfo`."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()
