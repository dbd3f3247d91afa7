"""Installs ticktrace's hooks as Python starts, and then runs the sitecustomize that this hides."""

import os
import sys


def _install(package_folder: str) -> None:
    """Install the hooks, from the job's own ticktrace or else from the one in this folder."""
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    installed = find_spec("ticktrace")
    if not (installed and installed.origin):  # The job's Python need not have it installed.
        spec = spec_from_file_location("ticktrace", os.path.join(package_folder, "__init__.py"))
        assert spec
        assert spec.loader
        sys.modules["ticktrace"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ticktrace"])
    from ticktrace import integrations

    integrations.install()


def _main() -> None:
    hook_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != hook_folder]
    try:
        if sys.version_info >= (3, 9):  # noqa: UP036 - any Python that the job starts comes here
            _install(os.path.dirname(hook_folder))
    except Exception as error:
        from contextlib import suppress

        # Text that cannot be written would stay in its buffer, and make the job exit with 120.
        with suppress(Exception):
            os.write(sys.stderr.fileno(), f"ticktrace: the hooks are off: {error!r}\n".encode())
    # With this folder off the path, the same name finds the sitecustomize that was hidden.
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if __name__ == "sitecustomize":
    _main()
