"""Where the dashboards go, and what is in each file."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from devtools.dashboards import fleet, job, pipeline

FOLDER = Path(__file__).resolve().parents[2] / "deploy/helm/ticktrace/files/dashboards"


def rendered() -> dict[str, str]:
    boards = [module.board().build() for module in (fleet, job, pipeline)]
    for board in boards:
        for number, panel in enumerate(board.panels or [], 1):
            panel.id_val = number
    plain = json.loads(JSONEncoder().encode(boards), object_hook=_in_sight)
    return {f"{b['uid']}.json": json.dumps(b, sort_keys=True, indent=1) + "\n" for b in plain}


def _in_sight(part: dict[str, Any]) -> dict[str, Any]:
    """The SDK puts every link into a menu, and has no way to say otherwise."""
    return {key: value for key, value in part.items() if value != "inControlsMenu"}
