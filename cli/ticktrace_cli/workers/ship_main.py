"""What the process of `ticktrace ship` runs once `shipping` has started it afresh."""

import json
import os
import sys
from importlib import import_module


def _import_fastavro_without_snappy() -> None:
    """fastavro would load 1.6 MB of codecs for Avro's container files, which nothing here uses."""
    sys.modules["cramjam"] = None  # type: ignore[assignment]
    try:
        import_module("fastavro")
    finally:
        del sys.modules["cramjam"]


def main() -> None:
    """Ships with the settings in the environment, and the options in the last argument."""
    _import_fastavro_without_snappy()
    from ticktrace_cli import console
    from ticktrace_cli.exit_codes import exit_on_expected_errors
    from ticktrace_cli.workers.shipping import ShipOptions, ship_here
    from ticktrace_settings.settings import Settings

    console.unbuffer_standard_error()
    console.set_up_logging()
    with exit_on_expected_errors():
        ship_here(Settings.of_variables(os.environ), ShipOptions(**json.loads(sys.argv[-1])))


if __name__ == "__main__":
    main()
