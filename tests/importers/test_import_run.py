import gzip
import json
import os
import pty
import subprocess

from tests.support.archives import tar, zipped
from tests.support.deployment import TICKTRACE
from tests.support.traces import load_trace


def trace(*names):
    flow = {"name": "launch", "id": 1}
    spans = [{"ph": "X", "name": name, "ts": 1, "dur": 9} for name in names]
    return json.dumps(
        [*spans, flow | {"ph": "s", "ts": 2}, flow | {"ph": "f", "ts": 3}, {"ph": "O"}]
    )


def test_a_folder_imports_in_parallel_once_and_a_faulty_file_is_left_out(local):
    (folder := local.folder / "my traces").mkdir()
    for rank in range(3):
        (folder / f"rank{rank}.JSON").write_text(trace("same"))
    (folder / "settings.json").write_text("{}")
    (folder / "rank3.json").write_text(trace("late")[:30])
    done = local.command("import", "--job", "j", "--parallel", "2", folder, code=2)
    assert "rank1.JSON: rank 1, 3 events; skipped 1 events of phase 'O'" in done.stdout
    assert "rank3.json: line 1, byte" in done.stderr
    assert "1 of 4 files were not imported" in done.stderr
    assert "skipped" in next(line for line in done.stderr.splitlines() if "settings.json" in line)

    (folder / "rank3.json").write_text(trace("late"))
    local.command("import", "--job", "j", folder)
    assert local.export("j").names() == ["late", "same", "same", "same"]
    assert (
        local.count("kind = 'flow'") == local.count("kind = 'flow' AND stream = peer_stream") == 4
    )


def test_an_archive_imports_as_its_folder_does_and_only_once(local):
    members = {
        "run/rank0/t.json": trace("a").encode(),
        "run/rank1/t.json.gz": gzip.compress(trace("b").encode()),
        "run/notes.md": b"passed over",
    }
    for name, content in members.items():
        (local.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (local.folder / name).write_bytes(content)
    (local.folder / "packed").mkdir()
    (local.folder / "packed" / "run.zip").write_bytes(zipped(members))
    (local.folder / "run.tar.gz").write_bytes(tar(members))
    done = local.command("import", "--job=j", "--parallel=2", "run.tar.gz")
    assert ("run.tar.gz/run/rank1/t.json.gz: rank 1, 3" in done.stdout, done.stderr) == (True, "")
    stored = local.count()
    local.command("import", "--job=j", "--parallel=1", "run.tar.gz", "packed", "run")
    assert (local.count(), local.export("j").names()) == (stored, ["a", "b"])


def test_what_is_wrong_in_an_archive_is_told_by_the_archives_name(local):
    members = {
        "good.json": trace("a").replace('"a"', '"say "hi""').encode(),
        "bad.json": b'[{"ph":',
        "../up.json": b"[]",
        "inner.zip": zipped({}),
    }
    packed = {"a.tgz": tar(members), "b.zip": zipped({"x.json": b"{}"}), "c.zip": b"PK\x03\x04"}
    for name, content in packed.items():
        (local.folder / name).write_bytes(content)
    told = local.command("import", "--job=j", "--parallel=1", *packed, code=2).stderr
    for line in (
        'skipped a.tgz/../up.json: its path has ".."',
        "a.tgz/bad.json: line 1, byte 7: the file is cut short",
        "warning: a.tgz/good.json: mended 1 string",
        "a.tgz/inner.zip: it is an archive inside an archive",
        "b.zip: the archive has no trace",
        "c.zip: it cannot be unpacked",
        "4 of 5 files were not imported",
    ):
        assert f"ticktrace: {line}" in told
    assert local.export("j").names() == ['say "hi"']


def test_nothing_to_import_is_an_error(local):
    (local.folder / "empty").mkdir()
    assert "has no trace, profile" in local.command("import", "--job", "j", "empty", code=2).stderr
    assert (
        "gone.json: No such file"
        in local.command("import", "--job", "j", "gone.json", code=2).stderr
    )


def test_an_export_imports_again_with_its_steps_collectives_and_unfinished_spans(local):
    source = """
        import os
        for n in ticktrace.steps(range(2)):
            with ticktrace.collective("all_reduce", ranks=[0, 3]): ticktrace.counter("loss", n / 3)
        with ticktrace.span("last"): os._exit(0)
        """
    local.command("run", "--job", "live", "--", *local.script(source), RANK="3")
    local.command("export", "--job", "live", "-o", "live.json.gz")
    local.command("import", "--job", "copy", "live.json.gz")
    columns = "rank, kind, category, name, start_ns, duration_ns, value, args, unfinished"
    live, copy = (
        local.query(f"SELECT {columns}, step FROM events WHERE job = '{job}' ORDER BY ALL")
        for job in ("live", "copy")
    )
    assert (len(copy), copy) == (9, live)


def test_progress_is_shown_on_a_terminal_only(local):
    (local.folder / "t.json").write_text(trace("a"))
    assert local.command("import", "--job", "j", "t.json").stderr == ""
    screen, terminal = pty.openpty()
    command, environment = [*TICKTRACE, "import", "--job", "j", "t.json"], local.environment
    subprocess.run(
        command, env=environment | {"TERM": "xterm"}, cwd=local.folder, stderr=terminal, check=True
    )
    assert b"Importing" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


def test_a_file_of_no_known_format_fails_and_ranks_that_are_not_named_are_told_of(local):
    for name, text in {"a/t.json": trace("a"), "b/t.json": trace("b"), "b/x.bin": "\x01"}.items():
        (local.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (local.folder / "in" / name).write_text(text)
    told = local.command("import", "--job=j", "--parallel=1", "in", code=2).stderr
    assert "x.bin: its format is unknown" in told
    assert "2 folders name no rank" in told
    assert told.endswith("1 of 3 files were not imported\n")
    local.command("import", "--job=j", "--rank=4", "in/a")
    assert "ranks: 2" in local.command("export", "--job=j", "--per-rank=out").stdout
    files = sorted((local.folder / "out").iterdir())
    assert [(path.name, load_trace(path).names()) for path in files] == [
        ("rank-0.json.gz", ["a", "b"]),
        ("rank-4.json.gz", ["a"]),
    ]
    assert "give either" in local.command("export", "--job=j", code=2).stderr
