"""Where the dashboards go, and what is in each file."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from devtools.dashboards import fleet, job, pipeline

FOLDER = Path(__file__).resolve().parents[2] / "deploy/helm/ticktrace/files/dashboards"


def rendered() -> dict[str, str]:
    boards = [module.board().build() for module in (fleet, job, pipeline)]
    for board in boards:
        for number, panel in enumerate(board.panels or [], 1):
            panel.id_val = number
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {f"{board.uid}.json": encoder.encode(board) + "\n" for board in boards}
