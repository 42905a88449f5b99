"""Who may use the server. A web page can reach loopback too, by its own name or from its own origin."""

import hmac
import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxq.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_name(address: str) -> str:
    """Without its port or brackets, in lower case."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").rstrip(".")
    except ValueError:
        return ""


@dataclass(frozen=True)
class Access:
    api_key: str | None
    origins: Sequence[str]
    hosts: Sequence[str]
    """Names that a request may give the server, beside those of loopback."""
    is_local: bool
    """Whether it listens on loopback alone."""

    @property
    def _origins(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in self.origins]

    def check_sender(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        checks_host = (self.is_local or self.hosts) and "*" not in self.hosts
        if checks_host and not (is_loopback(name := _host_name(host)) or name in map(_host_name, self.hosts)):
            message = (
                f"The Host {host[:200]!r} is not this server's. To allow it, name it in --allowed-hosts."
            )
            raise ApiError(message, status=403)
        is_own = checks_host and origin == f"http://{host}"
        if origin is not None and not is_own and not {"*", origin.lower()} & set(self._origins):
            message = f"The Origin {origin[:200]!r} is foreign. To allow it, name it in --allowed-origins."
            raise ApiError(message, status=403)

    def check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not hmac.compare_digest(given, self.api_key.encode()):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")

    def middleware(self) -> list[Middleware]:
        """A browser asks what it may send before it sends a key, so the key comes after CORS."""
        return [
            Middleware(_Guard, self.check_sender),
            Middleware(CORSMiddleware, self._origins, ["*"], ["*"], allow_private_network=True),
            Middleware(_Guard, self.check_key),
        ]


@dataclass(frozen=True)
class _Guard:
    app: ASGIApp
    check: Callable[[Headers], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check(Headers(scope=scope))
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)
