import json

import pytest

from tests.support.identity import TokenEndpoint, serving
from tests.support.services import certificate
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.kafka_log import oauth
from ticktrace_transport.security import KafkaSecurity

CLIENT, SECRET = "my:client", "s3cr3t +%:ä"


def provider(tmp_path, url, secret=SECRET, **more):
    (path := tmp_path / "secret").write_text(secret)
    client = {"sasl_username": CLIENT, "sasl_password_file": str(path), "sasl_token_url": url}
    return oauth.TokenProvider(KafkaSecurity(sasl_mechanism="OAUTHBEARER", **client, **more))


@pytest.fixture
def endpoint():
    with serving(TokenEndpoint(CLIENT, SECRET, seconds=1000)) as server:
        yield server


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_anew_each_time_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "token").write_text("first")
    tokens = oauth.TokenProvider(KafkaSecurity(sasl_token_file=str(path)))
    assert tokens.token() == "first"
    path.write_bytes("a.b-c. \r\n\r\n".encode(encoding))
    assert tokens.token() == "a.b-c."
    path.write_text('{"access_token": "s3cr3t"}')
    with pytest.raises(BadInput, match=f"^{path}: expected a bearer token and nothing else$"):
        tokens.token()


def test_a_token_is_renewed_early_and_outlasts_an_outage(tmp_path, endpoint, monkeypatch):
    tokens = provider(tmp_path, endpoint.url, sasl_scope="kafka write")

    def requests_by(second):
        monkeypatch.setattr(oauth.time, "time", lambda: 1e9 + second)
        assert tokens.token().startswith("eyJ")
        return len(endpoint.forms)

    assert [requests_by(second) for second in (0, 700, 800, 801)] == [1, 1, 2, 2]
    assert endpoint.forms[0] == {"grant_type": "client_credentials", "scope": "kafka write"}
    tokens.forget()
    assert requests_by(1000) == 3
    endpoint.forced = 503, "down"
    assert requests_by(1900) == 4
    with pytest.raises(OSError, match="HTTP 503"):
        requests_by(2001)


@pytest.mark.parametrize(
    ("forced", "cause"),
    [
        (None, r"gives no token \(HTTP 401, invalid_client\); check"),
        ((400, json.dumps({"error": "wrong s3cr3t"})), r"gives no token \(HTTP 400\)"),
        ((200, "<html>s3cr3t</html>"), "answers with no access_token"),
        ((200, json.dumps({"access_token": "s3cr3t\x01x=y"})), "answers with no access_token"),
    ],
)
def test_an_endpoints_refusal_is_named_and_not_quoted(tmp_path, endpoint, forced, cause):
    endpoint.forced = forced
    with pytest.raises(OSError, match=f"{endpoint.url} {cause}") as refusal:
        provider(tmp_path, endpoint.url, "wrong s3cr3t").token()
    assert "s3cr3t" not in str(refusal.value)


def test_the_secret_goes_only_to_an_endpoint_whose_certificate_is_trusted(tmp_path):
    certificate(tmp_path, "ca")
    certificate(tmp_path, "idp", "ca")
    pem = tmp_path / "both.pem"
    pem.write_text((tmp_path / "idp.key").read_text() + (tmp_path / "idp.pem").read_text())
    with serving(TokenEndpoint(CLIENT, SECRET, pem_file=pem)) as endpoint:
        with pytest.raises(OSError, match="certificate verify failed"):
            provider(tmp_path, endpoint.url).token()
        assert endpoint.forms == []
        assert provider(tmp_path, endpoint.url, tls_ca_file=str(tmp_path / "ca.pem")).token()
