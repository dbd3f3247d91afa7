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


@pytest.mark.parametrize("given", [{"store": "s3://key:s3c/ret@bucket"}, {"brokers": "u:s3c@k:1"}])
def test_a_password_in_an_address_is_refused_and_not_quoted(given):
    with pytest.raises(BadInput, match="take no password") as refusal:
        Settings.resolve(**given)
    assert "s3c" not in str(refusal.value)
