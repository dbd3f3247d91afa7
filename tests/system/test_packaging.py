"""The packages, built from a copy of the tracked files and used far from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[2]
TRAIN = "import ticktrace\nfor n in ticktrace.steps(range(3)): ticktrace.mark('m', n=n)"


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        call("git", *command, cwd=copy)
    return copy


def wheel(project, folder, **options):
    """By way of the source distribution, which so has to be whole too."""
    call(sys.executable, "-m", "build", "--outdir", folder, project, **options)
    (built,) = folder.glob("*.whl")
    return built


def environment_with(folder, *requirement):
    if not folder.exists():
        call(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", *requirement)
    return folder / "bin"


def test_the_demo_works_from_a_wheel_and_from_git(local, source):
    from_git = "--force-reinstall", "--no-deps", f"git+file://{source}"
    for package in ([wheel(source, local.folder / "dist")], from_git):
        done = local.run([environment_with(local.folder / "venv", *package) / "ticktrace", "demo"])
        assert "straggler: rank 2 " in done.stdout
        assert done.stderr == ""


@pytest.mark.parametrize("compiler", [True, False])
def test_the_producer_alone_writes_rings_that_ship(local, source, compiler):
    variables = local.environment | ({} if compiler else {"CC": "false"})
    built = wheel(source / "producers", local.folder / "dist", env=variables)
    assert built.name.startswith("ticktrace_producer-0.1.0-cp39-abi3-")
    with zipfile.ZipFile(built) as archive:
        assert ("ticktrace/_native.abi3.so" in archive.namelist()) == compiler
    programs = environment_with(local.folder / "venv", built)
    installed = {path.name.split("-")[0] for path in programs.parent.glob("lib/*/site-packages/*")}
    assert installed == {"ticktrace", "ticktrace_producer"}
    with zipfile.ZipFile(built) as archive:
        modules = (source / "producers").glob("ticktrace/**/*.py")
        assert {str(m.relative_to(source / "producers")) for m in modules} <= {*archive.namelist()}

    errors = local.run([programs / "python", "-c", TRAIN], PATH=str(programs)).stderr
    assert f"ticktrace ship --ring-dir {local.rings}" in errors
    assert ("pure-Python" in errors) != compiler
    assert not (local.rings / "shipper.starting").exists()
    local.command("ship", "--drain")
    assert not list(local.rings.glob("*.ring"))
    local.command("serve", "--drain")
    assert local.count() == 9


def test_the_extension_built_on_the_newest_python_runs_on_the_oldest(local, source, pythons):
    built = local.folder / "library"
    shutil.copytree(source / "producers" / "ticktrace", built / "ticktrace")
    headers = call(pythons[-1], "-c", "import sysconfig; print(sysconfig.get_path('include'))")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers.strip()}"]
    call("cc", *flags, "_native.c", "-o", "_native.abi3.so", cwd=built / "ticktrace")
    script = local.script("for n in ticktrace.steps(range(20_000)): ticktrace.mark('m', n=n)")[1]
    for python in (pythons[0], pythons[-1]):
        done = local.run([python, script], PYTHONPATH=str(built), TICKTRACE_SHIPPER="external")
        assert done.stderr == ""
    local.command("serve", "--drain", "--files", "none")
    assert local.count() == 2 * 3 * 20_000
