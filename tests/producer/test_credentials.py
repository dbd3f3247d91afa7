import argparse
import json
from collections import OrderedDict
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ticktrace._shared.credentials import redact_arguments
from ticktrace._shared.text import encode_args

SECRET = "Xq7zXq7zXq7zXq7zXq7zXq7z"
NAMES = [
    *("hf_token", "token", "HF_TOKEN", "hubToken", "use_auth_token", "api_tokens", "token_2"),
    *("password", "PGPASSWORD", "db_pass", "passphrase", "secret", "client_secret", "secrets"),
    *("api_key", "apiKey", "WANDB_API_KEY", "aws_secret_access_key", "private_key", "credentials"),
    *("Authorization", "auth", "Cookie", "Pwd", "openai_key", "launchpad_token"),
    *("HF_TOKEN_READ", "DB_PASSWORD_PROD"),
]


@dataclass
class Config:
    lr: float
    inner: object


def recorded(**args):
    return redact_arguments(encode_args(args).decode())


def ways_to_pass(name, secret):
    yield {name: secret}
    yield {name: [secret, {"inner": secret}]}
    yield {name: Config(1, secret)}
    yield [["lr", 1], [name, secret], [name.encode(), secret]]
    yield {name.encode(): secret}
    yield [{"name": name, "value": secret}]
    yield ["train.py", f"--{name}", secret, "--lr", "1"]
    yield argparse.Namespace(**{name: secret, "lr": 1})
    yield argparse.Namespace(**{name: Config(1, (secret, secret))})
    for inner in ({name: secret}, OrderedDict({name: secret}), [f"--{name}", secret]):
        yield Config(1, inner)
    yield Config(1, {name: secret.encode()})
    yield json.dumps({name: secret})
    yield Config(1, json.dumps({name: secret}))


@pytest.mark.parametrize("name", NAMES)
def test_text_under_a_credentials_name_is_left_out_however_it_is_passed(name):
    flag = name.replace("_", "-")
    texts = [f"{name}={SECRET} lr=1", f"train.py --{flag} {SECRET}", f"lr: 1\n{name}: {SECRET}"]
    for value in (*ways_to_pass(name, SECRET), *texts, f"https://host/data?a=1&{name}={SECRET}"):
        text = recorded(tokens=4096, config=value)
        assert (SECRET in text, json.loads(text)["tokens"]) == (False, 4096), text


@given(st.text(), st.text())
def test_no_character_of_a_credential_ends_it_early(before, after):
    for value in ways_to_pass("password", before + SECRET + after):
        assert SECRET not in recorded(config=value)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (f"postgres://me:{SECRET}@db:5432/x", "postgres://me:<redacted>@db:5432/x"),
        (f"redis://:a@b/{SECRET}@cache", "redis://:<redacted>@cache"),
        (f"https://{SECRET}@git.example/x", "https://<redacted>@git.example/x"),
        (f"https://b/k?X-Amz-Signature={SECRET}&a=1", "https://b/k?X-Amz-Signature=<redacted>&a=1"),
        (f"curl -H 'X: Bearer {SECRET}'", "curl -H 'X: Bearer <redacted>'"),
        (f"Namespace(hf_token='{SECRET}', lr=0.1)", "Namespace(hf_token='<redacted>', lr=0.1)"),
        (f"Authorization: Api-Key {SECRET}\nA: b", "Authorization: <redacted>\nA: b"),
        (f"Cookie: a=b; sid={SECRET}", "Cookie: <redacted>"),
        (f"?password=a&{SECRET}&lr=1", "?password=<redacted>&lr=1"),
        (f"amqp://me:a'{SECRET}@host", "amqp://me:<redacted>@host"),
        ("--password=123456 --token=7", "--password=<redacted> --token=7"),
    ],
)
def test_what_is_around_a_credential_stays(given, stored):
    assert json.loads(recorded(source=given)) == {"source": stored}


def test_what_only_looks_like_a_credential_is_stored_as_it_was_recorded():
    args = {"tokens": 4096, "token": 17, "max_tokens": "4k", "tokenizer": "gpt2", "key": "7/1"}
    args |= {"eos_token": "</s>", "hf_token": None, "use_auth_token": True, "password": ""}
    args |= {"author": "me", "forward_pass": "first", "note": "the next token is slow"}
    args |= {"words": ["a", "token", "more"], "config": Config(1, {"pad_token": "<pad>"})}
    args |= {"urls": ["http://host:8080/a@b", "abfss://box@account/x", "ssh://git@host/x"]}
    rates = {"loss_per_token": 2.302585092994046, "sec_per_token": 1e-05, "per_token": 4.2e16}
    args |= rates | {"rates": Config(1, rates), "nan_token": float("nan"), "num_pass": 2}
    args |= {"axes": ["token", "channel"], "argv": ["--max-token", "4096", "--eos-token", "</s>"]}
    args |= {"image_token": "<|image|>", "image": "docker://pytorch:24.01@sha256:0f"}
    args |= {"phase": "forward pass: layer", "pass": 2, "sort_key": "loss", "cls_token": "[CLS]"}
    assert recorded(**args) == encode_args(args).decode()
