"""Signs in to Amazon MSK with IAM. kafka-python makes the signature; this finds what it signs with.

Its own search has three faults. It takes the region from AWS_DEFAULT_REGION alone, which may be
unset or the store's. Without credentials it raises AttributeError. And it assumes a role anew for
each connection, under a new session name, which MSK refuses when a connection authenticates again.
"""

import os
import re
import threading
from typing import Any

from kafka.net.sasl import register_sasl_mechanism
from kafka.net.sasl.msk import AwsMskIamClient, SaslMechanismAwsMskIam

from ticktrace_schemas.errors import BadInput
from ticktrace_transport.security import MSK_IAM

try:
    from botocore.credentials import RefreshableCredentials
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
except ImportError:
    raise BadInput(
        f"{MSK_IAM} needs the package botocore: in ticktrace's source, run pip install '.[msk]'"
    ) from None

_REGION_IN_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?\.?$")

_lock = threading.Lock()
_renewing: RefreshableCredentials | None = None  # a role's, which renew themselves


def install() -> None:
    """Makes every client of this process sign in this way."""
    register_sasl_mechanism(MSK_IAM, _Mechanism, overwrite=True)


def sign_in_message(host: str) -> bytes:
    """Returns what a broker is sent. Raises BadInput or OSError for what is missing."""
    try:
        region = _region(host)
        keys = _credentials().get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"AWS gives no credentials: {error}") from None
    client = AwsMskIamClient(host, keys.access_key, keys.secret_key, region, keys.token)
    return bytes(client.first_message())


class _Mechanism(SaslMechanismAwsMskIam):  # type: ignore[misc]
    def auth_bytes(self) -> bytes:
        return sign_in_message(self.host)


def _region(host: str) -> str:
    in_host = _REGION_IN_HOST.search(host.lower())
    if in_host:
        return in_host[1]
    region = os.environ.get("AWS_REGION") or Session().get_config_variable("region")
    if not region:
        raise BadInput(f"the name {host} does not tell the cluster's region; set AWS_REGION")
    return str(region)


def _credentials() -> Any:
    """Fixed keys are looked up each time, so that a file of them may be rotated."""
    global _renewing
    with _lock:
        credentials = _renewing or Session().get_credentials()
        if isinstance(credentials, RefreshableCredentials):
            _renewing = credentials
    if credentials is None:
        raise OSError(
            "there are no AWS credentials; give this process a role, or set"
            " AWS_SHARED_CREDENTIALS_FILE"
        )
    return credentials
