import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import require

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_c_writer_is_clean_under_the_address_and_undefined_behaviour_sanitizers(local):
    found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    require(Path(found).is_absolute(), "GCC's libasan")
    package = local.folder / "ticktrace"
    shutil.copytree(ROOT / "producers/ticktrace", package, ignore=shutil.ignore_patterns("*.so"))
    flags = "-shared -fPIC -g -O1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover"
    include, built = sysconfig.get_path("include"), package / "_native.abi3.so"
    local.run(["gcc", *flags.split(), f"-I{include}", package / "_native.c", "-o", built])
    local.environment |= {
        "LD_PRELOAD": found,
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter itself leaks at exit.
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": f"{local.folder}:{ROOT}",
        "TICKTRACE_SHIPPER": "external",
        "TICKTRACE_RING_EVENTS": "64",
    }
    done = local.run([sys.executable, "-m", "tests.fuzz.drive_writer"])
    assert done.stdout.splitlines()[-1] == str(built)
