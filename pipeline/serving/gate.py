"""Turn a request away before its body is read: foreign, without the key, too large, too slow, or one too many."""

import asyncio
import hmac
import re
import socket
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OPEN_PATHS = ("/", "/healthz", "/openapi.json")
UPLOAD_SECONDS, STALL_SECONDS = 60, 10


@dataclass(frozen=True)
class Limits:
    max_bytes: int = 20_000_000
    max_pixels: int = 50_000_000
    queue: int = 64
    corrections_bytes: int = 2_000_000_000


def refusal(status: int, message: str) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse({"error": message}, status, headers)


def is_this_machine(host: str) -> bool:
    """Whether a `Host` header is an address, or a name of this machine.

    Another site can point its own name at this machine, and its pages then pass for ours. It cannot own an address.
    """
    name, own = re.sub(r"\.?(:\d*)?$", "", host.lower()), socket.gethostname().lower()
    short = own.partition(".")[0]
    is_address = bool(re.fullmatch(r"[0-9.]+|\[[0-9a-f:.]+\]", name))
    return is_address or name in ("", "localhost", own, short, f"{short}.local")


def is_from_another_site(headers: Headers, allowed: Collection[str]) -> bool:
    """Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback, so `Origin` is compared too.

    A proxy may replace `Host`, so our page repeats it in `X-Forwarded-Host`. No browser lets another site set that.
    """
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if "*" in allowed or origin in allowed:
        return False
    if site:
        return site not in ("same-origin", "none")
    return origin is not None and origin.partition("://")[2] not in (
        headers.get("host"),
        headers.get("x-forwarded-host"),
    )


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, key: str | None) -> None:
        self.app, self.limits, self.key, self._admitted = app, limits, key, 0
        self._too_large = f"The upload is past the limit of {limits.max_bytes:,} bytes."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        if not (self.key or is_this_machine(headers.get("host", ""))):
            message = "That is not this machine's name. Use its address, or start the service with PIPELINE_API_KEY."
            return await refusal(403, message)(scope, receive, send)
        if scope["path"] in OPEN_PATHS:
            return await self.app(scope, receive, send)
        given = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        # Beyond ASCII, some clients send a header in UTF-8 and others in Latin-1.
        if self.key and not any(
            hmac.compare_digest(given.encode(form), self.key.encode()) for form in ("latin-1", "utf-8")
        ):
            return await refusal(401, "Send the API key, as 'Authorization: Bearer KEY'.")(scope, receive, send)
        if scope["method"] != "POST":
            return await self.app(scope, receive, send)
        if int(headers.get("content-length", 0)) > self.limits.max_bytes:
            return await refusal(413, self._too_large)(scope, receive, send)
        if self._admitted >= self.limits.queue:
            return await refusal(503, "The service is busy. Try again in a moment.")(scope, receive, send)
        self._admitted += 1
        try:
            return await self.app(scope, self._limited(receive), send)
        finally:
            self._admitted -= 1

    def _limited(self, receive: Receive) -> Receive:
        """A body need not state its length, and one that never ends must not keep its place in the queue."""
        size, deadline = 0, asyncio.get_running_loop().time() + UPLOAD_SECONDS

        async def limited() -> Message:
            nonlocal size
            try:
                async with asyncio.timeout_at(deadline), asyncio.timeout(STALL_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The upload stalled, or took more than {UPLOAD_SECONDS} seconds.") from None
            if (size := size + len(message.get("body", b""))) > self.limits.max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return limited
