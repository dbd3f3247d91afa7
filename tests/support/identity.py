"""Stand-ins on loopback for what vouches for a client of Kafka: an OAuth server, STS and MSK."""

import base64
import json
import socket
import socketserver
import ssl
import struct
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote_plus, urlencode

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

REGION = "eu-north-1"
AWS_KEY, AWS_SECRET = "AKIAFAKE", "fake/s3cr3t"


def aws_variables(folder):
    """They keep botocore from the machine's credentials, and from every address but loopback."""
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG")
    return dict.fromkeys(files, str(folder / "none")) | {"AWS_EC2_METADATA_DISABLED": "true"}


def jwt(subject="root", seconds=600):
    """A token that is not signed, which Kafka's built-in validator takes."""
    claims = {"sub": subject, "iat": int(time.time()) - 60, "exp": time.time() + seconds}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


def server_context(pem_file):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem_file)
    return context


@contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _FormHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        status, text = self.server.answer(self.headers, {key: form[key][0] for key in form})
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class TokenEndpoint(ThreadingHTTPServer):
    """Gives one client its tokens. `forced` is an answer to give instead."""

    def __init__(self, client, secret, seconds=600, pem_file=None):
        super().__init__(("127.0.0.1", 0), _FormHandler)
        if pem_file:
            self.socket = server_context(pem_file).wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if pem_file else ''}://127.0.0.1:{self.server_port}/token"
        self._client, self._seconds = [client, secret], seconds
        self.forms, self.forced = [], None

    def answer(self, headers, form):
        self.forms.append(form)
        basic = base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode()
        if self.forced:
            return self.forced
        if [unquote_plus(part) for part in basic.split(":")] != self._client:
            return 401, json.dumps({"error": "invalid_client", "error_description": basic})
        token = jwt(self._client[0], self._seconds)
        return 200, json.dumps({"access_token": token, "expires_in": self._seconds})


class Sts(ThreadingHTTPServer):
    """Gives a role's credentials, each time others, that are due for renewal at once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _FormHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sessions = []

    def answer(self, headers, form):
        self.sessions.append(form["RoleSessionName"])
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        fields = {"AccessKeyId": f"ASIA{len(self.sessions)}", "SecretAccessKey": AWS_SECRET}
        fields |= {"SessionToken": "a+session/token=", "Expiration": expiry}
        text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for name in ("Credentials", f"{form['Action']}Result", f"{form['Action']}Response"):
            text = f"<{name}>{text}</{name}>"
        return 200, text


def is_signed(message, host, region):
    """Whether MSK's first message has the signature that botocore works out for it."""
    sent = json.loads(message)
    token = sent.get("x-amz-security-token")
    query = {"Action": "kafka-cluster:Connect", "X-Amz-Algorithm": "AWS4-HMAC-SHA256"}
    query |= {f"X-Amz-{name}": sent[f"x-amz-{name.lower()}"] for name in _SIGNED_FIELDS}
    query |= {"X-Amz-Security-Token": token} if token else {}
    request = AWSRequest("GET", f"https://{host}/?{urlencode(query)}")
    request.context["timestamp"] = sent["x-amz-date"]
    signer = SigV4QueryAuth(Credentials("", AWS_SECRET, token), "kafka-cluster", region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return signer.signature(text, request) == sent["x-amz-signature"]


_SIGNED_FIELDS = ("Credential", "Date", "Expires", "SignedHeaders")
_HANDSHAKE, _API_VERSIONS, _AUTHENTICATE = 17, 18, 36
_AUTHENTICATION_FAILED = 58
_SESSION_MS = 2000


class Msk(socketserver.ThreadingTCPServer):
    """MSK's TLS and IAM, before a real broker's plain listener. `keys` are those that signed in."""

    allow_reuse_address = True

    def __init__(self, port, broker, pem_file):
        super().__init__(("127.0.0.1", port), _MskHandler)
        self.broker, self.context = broker, server_context(pem_file)
        self.keys = []


class _MskHandler(socketserver.BaseRequestHandler):
    def handle(self):
        host, port = self.server.broker.split(":")
        with (
            suppress(OSError, struct.error),
            self.server.context.wrap_socket(self.request, server_side=True) as client,
            socket.create_connection((host, int(port))) as broker,
        ):
            self._relay(client, broker)

    def _relay(self, client, broker):
        from_client, from_broker = client.makefile("rb"), broker.makefile("rb")
        ends_at = 0
        while True:
            request = _read_frame(from_client)
            api, version, correlation, id_length = struct.unpack_from(">hh4sh", request)
            if api == _HANDSHAKE:
                response = correlation + struct.pack(">hih", 0, 1, 11) + b"AWS_MSK_IAM"
            elif api == _AUTHENTICATE:
                assert version == 2
                message = request[request.index(b'{"', 10 + id_length) : -1]
                is_good = is_signed(message, "127.0.0.1", REGION)
                if is_good:
                    self.server.keys.append(json.loads(message)["x-amz-credential"].split("/")[0])
                    ends_at = time.monotonic() + 3 * _SESSION_MS / 1000  # Tests share their cores.
                code, text = (0, b"") if is_good else (_AUTHENTICATION_FAILED, b"Access denied")
                body = struct.pack(">hB", code, len(text) + 1) + text + b"\x03{}"
                response = correlation + b"\0" + body + struct.pack(">qB", _SESSION_MS, 0)
            elif api == _API_VERSIONS or time.monotonic() < ends_at:
                broker.sendall(struct.pack(">i", len(request)) + request)
                response = _read_frame(from_broker)
            else:
                return
            client.sendall(struct.pack(">i", len(response)) + response)


def _read_frame(file):
    (size,) = struct.unpack(">i", file.read(4))
    return file.read(size)
