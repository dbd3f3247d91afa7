import gzip
import random
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
from types import SimpleNamespace

import pytest

from tests.support.archives import tar, zipped
from ticktrace_importers import archives, sources
from ticktrace_schemas.errors import BadInput

NOISE = random.Random(0).randbytes(3000)
TWO = {"a": NOISE, "b": NOISE}
each_kind = pytest.mark.parametrize("pack", [tar, zipped])


@pytest.fixture
def unpack(save, tmp_path, monkeypatch):
    """Gives an archive's files by name, and what was left out. Nothing else may be written."""
    (scratch := tmp_path / "deep" / "scratch").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def unpack(content):
        with archives.unpacked(save("packed", content)) as unpacked:
            paths = [path for path in unpacked.folder.rglob("*") if not path.is_dir()]
            found = {str(path.relative_to(unpacked.folder)): path.read_bytes() for path in paths}
        return found, unpacked.skipped_members

    yield unpack
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["deep", "packed", "scratch"]


def test_an_archive_is_known_by_its_content(save):
    packed = [tar(TWO), tar(TWO, "w"), zipped(TWO), zipped({})]
    others = [b"", b"[" + b" " * 256 + b"ustar", gzip.compress(b"[]"), b"\x1f\x8b broken"]
    found = [archives.is_archive(save("file.zip", content)) for content in (*packed, *others)]
    assert found == [True] * 4 + [False] * 4


@each_kind
def test_every_file_lands_below_the_folder_or_is_left_out(unpack, tmp_path, pack):
    absolute = f"{tmp_path}/absolute"
    names = ["./a/b", absolute, "../../../up", "a/../../up", "__MACOSX/a/._b"]
    assert unpack(pack(dict.fromkeys(names, b"x"))) == (
        {"a/b": b"x", absolute[1:]: b"x"},
        ['../../../up: its path has ".."', 'a/../../up: its path has ".."'],
    )


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_no_link_of_a_tar_is_made_or_written_through(unpack, tmp_path, kind):
    link = tarfile.TarInfo()
    link.type = kind
    link.linkname = str(tmp_path)
    assert unpack(tar({"link": link, "link/file": b"x"})) == (
        {"link/file": b"x"},
        ["link: it is a link or a special file"],
    )


def test_a_zip_may_have_backslashes_for_slashes_and_its_links_are_left_out(unpack):
    link = zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16
    assert unpack(zipped({"rank1\\": b"", "rank1\\t.json": b"x", link: b".."})) == (
        {"rank1/t.json": b"x"},
        ["link: it is a link or a special file"],
    )


@each_kind
@pytest.mark.parametrize(
    "members",
    [
        {"a": bytes(2 << 20)},
        {str(n): bytes(1 << 19) for n in range(4)},
        {"a.gz": gzip.compress(bytes(2 << 20))},
    ],
    ids=["one", "together", "gzipped"],
)
def test_an_archive_that_expands_too_far_is_refused_with_the_limit(
    unpack, monkeypatch, pack, members
):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(BadInput, match=r"packed: it expands to over 1,048,576 bytes.* 200 times"):
        unpack(pack(members))


@each_kind
def test_a_large_archive_that_is_no_bomb_is_unpacked(unpack, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    assert unpack(pack(TWO)) == (TWO, [])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(tarfile.REGTYPE, "it expands to over 268,435,456"), (tarfile.XHDTYPE, "header claims")],
)
def test_a_huge_member_is_refused_by_its_header_alone(unpack, kind, cause):
    member = tarfile.TarInfo("huge")
    member.type = kind
    member.size = 1 << 32
    with pytest.raises(BadInput, match=cause):
        unpack(gzip.compress(member.tobuf()))


@each_kind
def test_too_many_members_and_too_little_space_are_refused(unpack, monkeypatch, pack):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    with pytest.raises(BadInput, match="it has over 2 members"):
        unpack(pack(dict.fromkeys("abc", b"")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
    with pytest.raises(BadInput, match="over half the free space"):
        unpack(pack(TWO))


def changed(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGED = {
    "cut gzip": (tar(TWO)[:2000], "ended before"),
    "gzip's checksum": (changed(tar(TWO), -6), "CRC check failed"),
    "cut between members": (tar(TWO, "w")[: 512 + 3072], "it is cut short"),
    "tar's header": (changed(tar(TWO, "w"), 512 + 3072), "header is damaged"),
    "cut zip": (zipped(TWO)[:-30], "not a zip file"),
    "zip's checksum": (changed(zipped(TWO), 100), "Bad CRC-32 for file 'a'"),
    "password": (changed(zipped(TWO), zipped(TWO).index(b"PK\x01\x02") + 8), "'a' is encrypted"),
    "bzip2": (zipped(TWO, zipfile.ZIP_BZIP2), "a is neither stored nor deflated"),
    "file and folder": (tar({"a": b"", "a/b": b""}), "packed/a'"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_an_archive_that_cannot_be_unpacked_is_named_with_the_cause(unpack, damage):
    content, cause = DAMAGED[damage]
    with pytest.raises(BadInput, match=f"packed: it cannot be unpacked: .*{re.escape(cause)}"):
        unpack(content)


def test_a_members_place_gives_its_rank_and_then_the_archives(save):
    path = save("rank7.tgz", tar({"out/rank1/t.json": b"", "out/trace/t.json": b""}))
    with archives.unpacked(path) as unpacked:
        assert [source.rank for source in sources.find_unpacked(unpacked)] == [1, 7]


def test_a_member_that_lies_absurdly_deep_is_left_out(unpack):
    name = "a/" * 2000 + "t.json"
    assert unpack(tar({name: b""})) == ({}, [f"{name}: its path has over 64 parts"])
