"""Traces whose writer escaped nothing, and large parts of a file that are not its events."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ticktrace._shared import loose_json
from ticktrace_importers import json_stream
from ticktrace_schemas.errors import BadInput

PASTED = [
    'say "hi"',
    '"',
    '""',
    '3.5" disk',
    'print("a", "b")',
    'a", b',
    'a": "b',
    'pick "a", "b": "c"',
    'set "name": "x"',
    '{"device": "cpu", "dtype": "float32"}(12): run',
    '{"name": "x", "ts": "y"}',
    '[{"a": "b"}, {"c": "d"}]',
    'd["key"], e["other"]',
    'open { and "quote',
    'Library("test", "IMPL")\n(1): <module>',
    "tab\tand \x02",
    r"C:\Users\me\new.py(3): f",
    r"C:\new\train.py",
    r"load D:\runs\best.pt",
    r"torch\nn\functional.py(1457): relu",
    r"\\server\share\utils",
    "C:\\data\\",
    r'read "C:\data\"',
]
LAYOUTS = {
    "compact": '{"ph":"X","name":"@","ts":1,"args":{"a":"@","b":"@"}}',
    "name last": '{"ph":"X","ts":1,"args":{"a":"@","b":"@"},"name":"@"}',
    "indented": '{\n "ph": "X",\n "name": "@",\n "ts": 1,\n'
    ' "args": {\n  "a": "@",\n  "b": "@"\n }\n}',
}
SOUND = '{"ph":"X","name":"sound","ts":2,"args":{"a":"\\"\\\\\\n"}}'


def trace(*entries):
    return '{"traceEvents":[' + ",".join(entries) + "]}"


def named(events):
    return [(event["name"], json.loads(event["args"] or "{}")) for event in events]


@pytest.mark.parametrize("text", PASTED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_that_was_not_escaped_is_kept_as_written(load, layout, text):
    # On one line, two lone quotes in a row of arguments look like one pair.
    other = text if text.count('"') % 2 == 0 or layout == "indented" else "plain"
    entry = LAYOUTS[layout].replace('"@"', '"%s"')
    entry %= (text, other, text) if layout == "name last" else (text, text, other)
    expected = (text, {"a": text, "b": other})
    sound = ("sound", {"a": '"\\\n'})
    found = load(trace(entry, entry, SOUND, entry))
    assert named(found) == [expected, expected, sound, expected]


def test_strings_are_mended_in_arrays_in_keys_in_lines_and_beside_the_events(load):
    entry = r'{"ph":"X","name":"a "b"","ts":1,"args":{"C:\dir":["f("x", "y")", "\d", 1]}}'
    expected = ('a "b"', {"C:\\dir": ['f("x", "y")', "\\d", 1]})
    assert named(load(f"{entry}\n{entry}\n")) == [expected, expected]
    beside = r'{"note":"a "b"","traceEvents":[%s],"traceName":"C:\out\"}'
    assert named(load(beside % entry)) == [expected]


@pytest.mark.parametrize("word", ["inf", "-inf", "nan", "-nan", "-nan(ind)", "INF", "-Infinity"])
def test_a_number_that_is_not_finite_is_kept_as_it_is_spelled(load, word):
    entry = '{"ph":"X","name":"inf","ts":1,"args":{"ratio": @, "all": ["x", @]}}'
    found = load(trace(entry.replace("@", word)))
    assert named(found) == [("inf", {"ratio": word, "all": ["x", word]})]
    assert load.summary.warning == ""


@pytest.mark.parametrize("fault", [b"\x9f", b"\x02", b"\\c", b'"'])
def test_a_warning_counts_the_mended_strings_and_places_the_first(load, fault):
    garbled = b'{"ph":"X","name":"a%s","ts":1}' % fault
    assert len(load(b"[\n%s]" % b",\n".join([SOUND.encode(), garbled, garbled]))) == 3
    place = f"line 3, byte {len(SOUND) + 21}"
    assert re.fullmatch(f"mended 2 strings .* the first is at {place}", load.summary.warning)


@pytest.mark.parametrize(
    "text",
    ["a\nb", "Q:\nwhat is it", "X:\ntorch.Size", "a.py(1): f;\r\nb.py(2): g", r"C:\new\train.py"],
)
def test_escapes_that_are_meant_stay_escapes(load, text):
    event = {"ph": "X", "name": text, "ts": 1, "args": {"a": text}}
    assert named(load([event, event])) == [(text, {"a": text})] * 2
    assert load.summary.warning == ""


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text('"\\,:{}[] \nph'),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\,:} a'), inner),
    ),
    st.sampled_from([None, 1]),
)
def test_sound_json_beside_a_fault_reads_as_the_standard_library_reads_it(value, indent):
    text = json.dumps(value, indent=indent)
    found = loose_json.Decoder().decode(f'[inf, {text}, {{"a": {text}, "b": nan}}]')
    assert (found.value, found.mended) == (["inf", value, {"a": value, "b": "nan"}], [])


def test_a_fault_is_mended_wherever_a_chunk_ends(load, monkeypatch):
    monkeypatch.setattr(loose_json, "LOOKAHEAD_CHARACTERS", 100)
    name = '{"a": "é", "b": "C:\\x"}'
    entry = f'{{"ph":"X","name":"{name}","ts":1,"args":{{"v":-inf,"dir":"d\\"}}}}'
    expected = [(name, {"v": "-inf", "dir": "d\\"}), ("sound", {"a": '"\\\n'})] * 4
    for chunk in range(4, 300):
        monkeypatch.setattr(json_stream, "_CHUNK_BYTES", chunk)
        assert named(load(trace(*[entry, SOUND] * 4))) == expected, chunk


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ('{"ph":"X","name":"a" ', '"id":"b","ts":1}', "expected ','"),
        ('{"ph":"X","ts":1,"args":{"a":"b" ', '"c":"d"}}', "expected ','"),
        ('{"ph":"X","name":"a, "', 'cat":"b","ts":1}', "expected ','"),
        ('{"ph":"X","name":"a{"', 'ph":"X","name":"b","ts":1}', "expected ','"),
        ('{"ph":"X","name":"a",', 'id:1,"ts":1,"cat":"b"}', "expected a key in double quotes"),
        ('{"ph":"X","name":"a",', 'cat:"b","ts":1}', "expected a key in double quotes"),
        ('{"ph":"X","name" ', '"a","ts":1}', "expected ':'"),
        ('{"ph":"X","name":"a "b"","dur":inf,"ts":', "information}", "expected a value"),
    ],
)
def test_json_that_is_broken_in_another_way_is_refused_at_its_fault(load, before, after, cause):
    text = trace(SOUND, before + after, SOUND)
    at = text.index(before + after) + len(before)
    with pytest.raises(BadInput) as error:
        load(text)
    assert str(error.value).endswith(f"trace.json: line 1, byte {at}: not JSON: {cause}")


def test_a_trace_with_mended_names_is_refused_wherever_it_is_cut_short(load):
    text = trace(*[LAYOUTS["compact"].replace("@", 'a "b" \\c')] * 2)
    for length in range(1, len(text)):
        with pytest.raises(BadInput, match=r"trace\.json: line 1, byte \d+: "):
            load(text[:length])


FRAMES = {str(n): {"name": f"f{n}", "parent": str(n - 1)} for n in range(3000)}


@pytest.mark.parametrize("large", [FRAMES, list(FRAMES.values()), {"nested": [FRAMES]}])
def test_a_field_that_is_not_read_is_never_held_as_one_value(load, monkeypatch, large):
    monkeypatch.setattr(loose_json, "LOOKAHEAD_CHARACTERS", 100)
    monkeypatch.setattr(json_stream, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARACTERS", 2000)
    content = {"stackFrames": large, "traceEvents": [{"ph": "X", "ts": 1}], "samples": large}
    text = json.dumps(content | {"distributedInfo": {"rank": 3}}).replace("f2000", 'say "hi"')
    assert [event["rank"] for event in load(text)] == [3]


def test_a_fault_in_a_field_that_is_not_read_is_still_an_error(load):
    text = json.dumps({"traceEvents": [], "stackFrames": FRAMES})
    at = text.index('"f2000"')
    with pytest.raises(BadInput, match=f"byte {at}: not JSON: expected a value"):
        load(text.replace('"f2000"', "f2000"))
    with pytest.raises(BadInput, match="the file is cut short"):
        load(text[:at])
