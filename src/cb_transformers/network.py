"""Listening, and telling this machine's addresses from others'."""

import re
import socket
from collections.abc import Iterable
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_addressed_to_loopback(host_header: str) -> bool:
    """Another site can point its own name at this machine, but its pages then send that name."""
    return is_loopback(re.sub(r":\d+$", "", host_header))


def listen(host: str, ports: Iterable[int]) -> socket.socket:
    """On the first of `ports` that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host.strip("[]"), port), family=family)
        except OSError as error:
            failure = error
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
            return listener
    raise OSError(f"Cannot listen on {host}: {failure.strerror}. Choose another `host` or `port`.")


def address_of(host: str, listener: socket.socket) -> str:
    shown = f"[{host.strip('[]')}]" if ":" in host else host
    return f"http://{shown}:{listener.getsockname()[1]}"
