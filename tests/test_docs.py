import re
import sys
from pathlib import Path

import duckdb
import typer

import ticktrace
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace.integrations._hooks import HOOK_NAMES as HOOKS
from ticktrace_analysis import blind_spots, rules
from ticktrace_analysis.causes import Cause
from ticktrace_cli.main import app
from ticktrace_schemas.metrics import CATALOGUE
from ticktrace_store.table import SCHEMA

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def test_the_metrics_page_is_the_catalogue():
    rows = [f"| `{m.name}` | {m.type} | {', '.join(m.labels)} | {m.help} |" for m in CATALOGUE]
    assert re.findall(r"^\| `ticktrace_.*", page("metrics"), re.MULTILINE) == rows


def test_every_command_and_flag_has_help_and_is_documented_and_no_other_flag_is():
    found, text = dict(commands(typer.main.get_command(app))), page("commands")
    assert [name for name in found if f"## {name}\n" not in text and f"`{name}`" not in text] == []
    assert all(c.help and all(p.help for p in c.params) for c in found.values())
    flags = {o for c in found.values() for p in c.params for o in p.opts if o.startswith("--")}
    assert set(re.findall(r"--[a-z][a-z0-9-]*", text)) == flags | {"--help"}


def test_every_function_variable_and_column_is_documented():
    assert [name for name in ticktrace.__all__ if f"| `{name}" not in page("api")] == []
    assert [name for name in vars(CaptureSettings()) if f"`{name}`" not in page("captures")] == []
    assert [
        name for name in (*rules.kinds(), *blind_spots.KINDS) if f"`{name}`" not in page("findings")
    ] == []
    assert [name for name in HOOKS if f"`{name}`" not in page("hooks")] == []
    assert [name for name in SCHEMA.names if f"`{name}`" not in page("schemas")] == []
    source = "".join(path.read_text() for path in (ROOT / "producers/ticktrace").rglob("*.py"))
    variables = set(re.findall(r'"(TICKTRACE_\w+)', source))
    assert [name for name in variables if name not in page("api") + page("commands")] == []


def test_every_alert_has_its_runbook_section():
    rules = (ROOT / "deploy/helm/ticktrace/files/alerts.yaml").read_text()
    alerts = re.findall(r"alert: (\w+)", rules)
    assert re.findall(r"^## (\w+)$", page("alerts"), re.MULTILINE) == alerts
    assert re.findall(r"docs/alerts.md#(\w+)", rules) == [alert.lower() for alert in alerts]


def test_every_kind_of_finding_has_an_example():
    text = page("findings")
    assert set(re.findall(r"^(?:WARNING|CRITICAL) (\w+): ", text, re.MULTILINE)) == rules.kinds()


def test_every_cause_has_its_section_and_an_example():
    text = page("stops") + page("causes")
    assert set(re.findall(r"^## (\w+)$", text, re.MULTILINE)) == set(Cause)
    shown = re.findall(r"^  Cause: +(\w+)$", text + page("findings"), re.MULTILINE)
    assert set(shown) == set(Cause) - {Cause.UNKNOWN}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for path in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        links = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
        assert [link for link in links if not (path.parent / link).exists()] == [], path
        sections = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", path.read_text())
        for link, anchor in sections:
            assert anchor in anchors(path.parent / link if link else path), (path, link)


def test_each_package_has_its_folder_of_tests_and_its_row_in_the_architecture():
    packages = [path.parent for path in ROOT.glob("*/ticktrace*/__init__.py")]
    assert len(packages) > 10
    for package in packages:
        folder = package.name.partition("_")[2] or "producer"
        assert list((ROOT / "tests" / folder).rglob("test_*.py")), package
        assert f"| `{package.relative_to(ROOT)}` |" in page("architecture")


def test_the_example_runs_and_the_query_reads_it(local):
    local.command("run", "--job", "demo", "--", sys.executable, ROOT / "examples" / "train.py")
    query = re.search(r"```sql\n(.*?)```", page("schemas"), re.DOTALL)[1]
    ((rank, step_ms),) = duckdb.sql(
        query.replace("ticktrace-data/store", str(local.store))
    ).fetchall()
    assert (rank, step_ms > 0, local.count("kind = 'flow'")) == (0, True, 20)
