"""Installs ticktrace's hooks as Python starts, and then runs the sitecustomize that this hides."""

import os
import sys


def _install(package: str) -> None:
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    found = find_spec("ticktrace")
    if not (found and found.origin):  # The job's Python need not have it installed.
        spec = spec_from_file_location("ticktrace", os.path.join(package, "__init__.py"))
        assert spec
        assert spec.loader
        sys.modules["ticktrace"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ticktrace"])
    from ticktrace import integrations

    integrations.install()


def _main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != here]
    try:
        if sys.version_info >= (3, 9):  # noqa: UP036 - any Python that the job starts comes here
            _install(os.path.dirname(here))
    except Exception as error:
        sys.stderr.write(f"ticktrace: the hooks are off: {error!r}\n")
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _main()
