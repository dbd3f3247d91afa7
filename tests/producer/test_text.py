import json
import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rings import ship_all
from ticktrace._shared.text import MAX_ARGS_CHARACTERS, as_name, encode_args

any_text = st.text(st.characters() | st.characters(categories=["Cs"]))
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def decoded(**args):
    return json.loads(encode_args(args), parse_constant=lambda word: 1 / 0)


@given(values)
def test_json_values_come_back_equal(value):
    assert decoded(value=value) == {"value": value}


@given(any_text)
def test_any_text_becomes_valid_utf8(text):
    assert decoded(text=text)["text"].encode() == as_name(text).encode()


def test_what_json_lacks_is_described():
    loop = []
    loop.append(loop)
    assert decoded(
        nan=float("nan"), low=-np.inf, n=np.int8(3), tensor=np.zeros((2, 3), "f4"), raw=b"\xff"
    ) == {
        "nan": "NaN",
        "low": "-Infinity",
        "n": 3,
        "tensor": "ndarray(shape=(2, 3), dtype=float32)",
        "raw": "b'\\xff'",
    }
    assert "<too deep>" in str(decoded(loop=loop))


def test_a_value_past_the_limit_is_left_out_and_the_others_stay():
    assert decoded(a=1, text="x" * MAX_ARGS_CHARACTERS, many=range(10**18), z=2) == {
        "a": 1,
        "text": "<too large>",
        "many": "<too large>",
        "z": 2,
    }


def test_both_writers_spell_arguments_as_the_python_encoder_does(trainer):
    """Flow keys are compared as text, and the two ends may have different writers."""
    cases = [
        0,
        -1,
        2**63 - 1,
        -(2**63),
        2**64,
        0.1,
        1e22,
        -0.0,
        1e-7,
        5.0,
        float("inf"),
        None,
        True,
    ]
    cases += ["", "é😀", 'q"', "back\\", "new\nline", "\x7f", "\0", "\ud800", "x" * 505, "y" * 600]
    (trainer.folder / "cases").write_bytes(pickle.dumps(cases))
    source = "import pickle\nfor v in pickle.load(open('cases', 'rb')): ticktrace.mark('m', key=v)"
    trainer.run(trainer.script(source))
    ((_, events),) = ship_all(trainer.rings)
    assert [e["args"].encode() for e in events] == [encode_args({"key": case}) for case in cases]
