import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.identity import AWS_KEY, AWS_SECRET, Sts, aws_variables, is_signed, serving
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.kafka_log import msk_iam

HOST = "b-1.demo.abc123.c2.kafka.eu-west-1.amazonaws.com"


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Sets variables, in a process that has no other credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(msk_iam, "_renewing", None)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_variables(**aws_variables(tmp_path))
    return set_variables


def key_of(message):
    return json.loads(message)["x-amz-credential"].split("/")[0]


@pytest.mark.parametrize(
    ("host", "variables", "region"),
    [
        (HOST, {"AWS_DEFAULT_REGION": "of-the-store"}, "eu-west-1"),
        ("boot-x.c1.kafka-serverless.us-east-2.amazonaws.com", {}, "us-east-2"),
        ("b-2.x.y.c3.kafka.cn-north-1.amazonaws.com.cn", {}, "cn-north-1"),
        ("kafka.example", {"AWS_REGION": "a", "AWS_DEFAULT_REGION": "b"}, "a"),
        ("kafka.example", {"AWS_DEFAULT_REGION": "b"}, "b"),
    ],
)
def test_the_signature_is_for_the_clusters_region(aws, host, variables, region):
    aws(AWS_ACCESS_KEY_ID=AWS_KEY, AWS_SECRET_ACCESS_KEY=AWS_SECRET, **variables)
    message = msk_iam.sign_in_message(host)
    assert (is_signed(message, host, region), is_signed(message, host, "other")) == (True, False)


def test_what_is_missing_is_named(aws):
    with pytest.raises(BadInput, match="set AWS_REGION"):
        msk_iam.sign_in_message("kafka.example")
    with pytest.raises(OSError, match="there are no AWS credentials"):
        msk_iam.sign_in_message(HOST)


def test_a_rotated_file_of_keys_is_taken_up(aws, tmp_path):
    aws(AWS_SHARED_CREDENTIALS_FILE=(path := tmp_path / "keys"))
    for key in ("AKIAOLD", "AKIANEW"):
        path.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={AWS_SECRET}\n")
        assert key_of(msk_iam.sign_in_message(HOST)) == key


def test_a_role_is_renewed_under_one_session_name(aws, tmp_path):
    (token := tmp_path / "token").write_text("a web identity")
    with serving(Sts()) as sts:
        aws(AWS_ROLE_ARN="arn:aws:iam::000000000000:role/fake", AWS_WEB_IDENTITY_TOKEN_FILE=token)
        aws(AWS_ENDPOINT_URL_STS=sts.url, AWS_DEFAULT_REGION="eu-west-1")
        first = msk_iam.sign_in_message(HOST)
        time.sleep(1)  # botocore names a session by the second.
        second = msk_iam.sign_in_message(HOST)
    assert (key_of(first), key_of(second), len(set(sts.sessions))) == ("ASIA1", "ASIA2", 1)
    assert is_signed(second, HOST, "eu-west-1")


def test_botocore_is_loaded_only_for_iam_and_named_if_it_is_missing():
    source = """if True:
        import sys
        from ticktrace_settings.settings import Settings
        Settings.resolve(brokers="127.0.0.1:1").open_log()
        print([name for name in sys.modules if name.endswith(("botocore", "kafka_log.oauth"))])
        sys.modules["botocore"] = None
        Settings.resolve(brokers="127.0.0.1:1", sasl_mechanism="AWS_MSK_IAM").open_log()
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "BadInput: AWS_MSK_IAM needs the package botocore" in done.stderr
