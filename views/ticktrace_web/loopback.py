"""What a listener on loopback has to check."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    """Whether this name or address can be reached only from the same host."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_addressed_to_loopback(host_header: str) -> bool:
    """Whether a request names loopback as its host.

    A page from elsewhere can point its own name at 127.0.0.1, but has to send that name.
    """
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
