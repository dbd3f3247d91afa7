import pytest

from tests.support.services import certificate
from ticktrace_schemas.errors import BadInput
from ticktrace_settings.settings import Settings
from ticktrace_transport.security import KafkaSecurity


def sasl(path):
    return KafkaSecurity(sasl_mechanism="plain", sasl_username="u", sasl_password_file=str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\n  \n"])
def test_a_password_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "password").write_bytes(f" pä55 {ending}".encode(encoding))
    settings = sasl(path).client_settings()
    assert (settings["sasl_plain_password"], settings["security_protocol"]) == (
        " pä55 ",
        "SASL_SSL",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ca_file_reads_however_it_was_saved(tmp_path, encoding):
    certificate(tmp_path, "ca")
    path = tmp_path / "ca.pem"
    path.write_text("# Zürich\n" + path.read_text(), encoding, newline="\r\n")
    context = KafkaSecurity(tls_ca_file=str(path)).client_settings()["ssl_context"]
    assert context.cert_store_stats()["x509"] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "on one line"),
        (b"s3cret\nmore", "on one line"),
        (b"s3cret\rmore", "on one line"),
        (b"s3cret\xff", "not text"),
        ("s3cret".encode("utf-16") + b"x", "not text"),
    ],
)
def test_a_wrong_password_file_is_named_and_not_quoted(tmp_path, content, cause):
    (path := tmp_path / "password").write_bytes(content)
    with pytest.raises(BadInput, match=f"{path}: .*{cause}") as refusal:
        sasl(path).client_settings()
    assert "s3cret" not in str(refusal.value)
    assert refusal.value.__cause__ is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"security_protocol": "TLS"}, "--security-protocol is 'TLS', expected one of"),
        ({"security_protocol": "PLAINTEXT", "tls_ca_file": "a.pem"}, "--tls-ca-file is set, but"),
        ({"sasl_username": "u"}, "--sasl-mechanism is '', expected"),
        ({"sasl_mechanism": "PLAIN"}, "needs --sasl-username and --sasl-password-file"),
        ({"tls_ca_file": "absent"}, "absent: No such file"),
        ({"tls_ca_file": "a.key"}, "a.key: it has no certificate"),
        ({"tls_key_file": "a.key"}, "needs its certificate"),
        ({"tls_cert_file": "a.pem", "tls_key_file": "a.key"}, "--tls-key-password-file if"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    certificate(tmp_path, "a", password="locked")
    with pytest.raises(BadInput, match=cause):
        KafkaSecurity(**settings).client_settings()


@pytest.mark.parametrize(
    "given",
    [
        {"store": "s3://key:s3c/ret@bucket"},
        {"brokers": "u:s3c@k:1"},
        {"sasl_token_url": "https://u:s3c@idp"},
    ],
)
def test_a_password_in_an_address_is_refused_and_not_quoted(given):
    with pytest.raises(BadInput, match=r"takes? no password") as refusal:
        Settings.resolve(**given)
    assert "s3c" not in str(refusal.value)


OAUTH = {"sasl_mechanism": "oauthbearer"}
CLIENT = OAUTH | {"sasl_username": "u", "sasl_password_file": "p"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (OAUTH, "needs --sasl-token-file or --sasl-token-url"),
        (OAUTH | {"sasl_token_url": "https://idp"}, "needs --sasl-username and --sasl-password"),
        (CLIENT | {"sasl_token_file": "t"}, "--sasl-username is set, but --sasl-token-file has no"),
        (CLIENT | {"sasl_token_url": "idp/token"}, "expected https://HOST/PATH"),
        (CLIENT | {"sasl_token_url": "http://localhost.example/t"}, "would travel in the clear"),
        (OAUTH | {"sasl_token_file": "t", "sasl_extensions": "a=b,c"}, "has 'c', expected NAME="),
        (CLIENT | {"sasl_mechanism": "PLAIN", "sasl_scope": "s"}, "--sasl-scope is set, but PLAIN"),
        ({"sasl_mechanism": "AWS_MSK_IAM", "security_protocol": "SASL_PLAINTEXT"}, "needs TLS"),
        ({"strimzi_user_dir": "u", "sasl_username": "u"}, "--strimzi-user-dir has the credentials"),
        ({"strimzi_user_dir": "u", "tls_ca_file": "u/ca.crt"}, "has the clients' authority"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused_before_any_file_is_read(settings, cause):
    with pytest.raises(BadInput, match=cause):
        KafkaSecurity(**settings).check()


def test_a_strimzi_user_is_what_its_secret_says_and_both_of_a_clusters_authorities_count(tmp_path):
    for name in ("new", "old", "unrelated"):
        certificate(tmp_path, name)
    (tmp_path / "new.pem").rename(tmp_path / "ca.crt")
    (tmp_path / "old.pem").rename(tmp_path / "ca-2026-01-31T10-00-00Z.crt")
    (tmp_path / "unrelated.pem").rename(tmp_path / "tls.crt")
    (user := tmp_path / "user").mkdir()
    given = {"strimzi_user_dir": str(user), "tls_ca_file": str(tmp_path / "ca.crt")}
    with pytest.raises(BadInput, match="expected the keys of a KafkaUser's Secret"):
        KafkaSecurity(**given).client_settings()
    (user / "password").write_text("s3cret")
    (user / "sasl.jaas.config").write_text('Module required username="me" password="s3cret";')
    settings = KafkaSecurity(**given).client_settings()
    assert settings.pop("ssl_context").cert_store_stats()["x509"] == 2
    assert list(settings.values()) == ["SASL_SSL", "SCRAM-SHA-512", "me", "s3cret"]
    with pytest.raises(BadInput, match="has a SCRAM user, but --security-protocol is SSL"):
        KafkaSecurity(**given, security_protocol="SSL").client_settings()
