"""What a server is told, and whom it may answer."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field

from kfvision.errors import InputError

TOKEN_VARIABLE = "KFVISION_SERVE_TOKEN"


@dataclass(frozen=True)
class Settings:
    """Each but the token is an option of `kfvision serve`."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0: any that is free
    token: str | None = field(default=None, repr=False)
    no_token: bool = False  # something in front checks callers
    request_mib: int = 32
    queue_mib: int = 256
    max_megapixels: int = 120
    keep: str = ""
    keep_share: float = 0.01
    follow_seconds: int = 5
    linger_seconds: int = 0

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InputError(
                f"{TOKEN_VARIABLE} is empty, or has a space or a character that is not ASCII. "
                "Set it to a secret such as `openssl rand -hex 32` prints, or unset it."
            )
        if self.token and self.no_token:
            raise InputError(f"--no-token is given, and {TOKEN_VARIABLE} is set. Leave out one of them.")
        if self.request_mib > self.queue_mib:
            raise InputError(
                f"--request-mib is {self.request_mib}, so such a request would never fit. "
                f"Raise --queue-mib, which is {self.queue_mib}, to at least that."
            )
        if not 0 < self.keep_share <= 1:
            raise InputError(f"--keep-share is {self.keep_share:g}. Give a share above 0 and up to 1, such as 0.05.")


def token_from_environment() -> str | None:
    """One that was read from a file ends in a line break."""
    token = os.environ.get(TOKEN_VARIABLE)
    return token and token.strip()


def allowed_address(settings: Settings) -> tuple[socket.AddressFamily, str]:
    """A name is judged by the address that it stands for."""
    try:
        family, *_, place = min(socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError):
        raise InputError(f"--host '{settings.host}' is no address. Give one of this machine's, or 0.0.0.0.") from None
    if not (ipaddress.ip_address(place[0]).is_loopback or settings.token or settings.no_token):
        raise InputError(
            f"With --host {settings.host}, other machines could use the model. Set {TOKEN_VARIABLE} to a secret that "
            "callers must send, or give --no-token if something in front of the server checks them."
        )
    return family, str(place[0])


def listen(settings: Settings) -> socket.socket:
    family, address = allowed_address(settings)
    try:
        with_ipv4 = address == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((address, settings.port), family=family, dualstack_ipv6=with_ipv4)
    except OSError as error:
        raise InputError(
            f"Port {settings.port} of {settings.host} cannot be used: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
    # Connections inherit it, and asyncio would not set it for this socket. Without it, each answer waits for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
