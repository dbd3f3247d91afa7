"""The other tests here prove nothing unless their two sides are different code."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import release

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LOADED_FILES = """
    import sys
    import ticktrace_cli.main, ticktrace_shipper.shipper
    for name, module in sys.modules.items():
        if name.startswith("ticktrace"):
            print(module.__file__)
    """


def git(*arguments):
    return subprocess.check_output(["git", *map(str, arguments)], cwd=ROOT, text=True)


def test_the_old_side_runs_the_files_of_the_releases_commit_with_its_c_extension(local, old):
    files = [Path(line) for line in local.run(old.script(LOADED_FILES)).stdout.splitlines()]
    assert all(file.is_relative_to(release.FOLDER) for file in files)
    assert [file.name for file in files if file.suffix != ".py"] == ["_native.abi3.so"]

    sources = [file for file in files if file.suffix == ".py"]
    commit = release.COMMIT_FILE.read_text().strip()
    committed_hashes = git("ls-tree", "-r", "--object-only", commit).split()
    assert len(sources) > 50
    assert set(git("hash-object", *sources).split()) <= set(committed_hashes)


def test_the_new_side_runs_this_checkout(local):
    printed = local.run([sys.executable, "-c", "import ticktrace; print(ticktrace.__file__)"])
    assert Path(printed.stdout.strip()).is_relative_to(ROOT / "producers")
