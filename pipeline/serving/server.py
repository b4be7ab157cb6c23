"""`pipeline serve`: the socket, its connections, and a clean stop."""

import asyncio
import ipaddress
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from pipeline.serving.app import create_app
from pipeline.serving.gate import STALL_SECONDS, Limits
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

GRACE_SECONDS = 6
"""For the requests in hand after SIGTERM. Docker kills after 10."""
BACKLOG, MOST_CONNECTIONS, QUIET_SECONDS = 100, 2000, 600


class Connection(H11Protocol):
    """uvicorn waits for ever for a request's headers, so silent clients could use up the open files."""

    _warned = -float("inf")

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._await_request()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self.connections) > min(MOST_CONNECTIONS, files // 3 if files > 0 else MOST_CONNECTIONS):
            waiting = (each for each in self.connections if isinstance(each, Connection) and each._waiting)
            min(waiting, key=lambda each: each._timer.when())._close()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _waiting(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.is_closing()

    def _await_request(self) -> None:
        self._timer = self.loop.call_later(STALL_SECONDS, self._close)

    def _close(self) -> None:
        if self._waiting:
            self.transport.abort()
            if time.monotonic() > Connection._warned + QUIET_SECONDS:
                Connection._warned = time.monotonic()
                log.warning("Closing connections that send no request")


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def hang_up() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        asyncio.get_running_loop().call_later(GRACE_SECONDS, hang_up)
        await super().shutdown(sockets)


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except socket.gaierror:
        return False


def serve(
    folder: Path,
    host: str,
    port: int,
    limits: Limits,
    corrections: Path | None = None,
    origins: Sequence[str] = (),
    log_file: Path | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in hand."""
    if not (key := os.environ.get("PIPELINE_API_KEY", "").strip()).isprintable():
        raise PipelineError("PIPELINE_API_KEY holds a character that cannot be typed or sent. Choose another key.")
    if corrections and not (key or _is_loopback(host)):
        raise PipelineError(
            f"Anyone who can reach {host} could teach the model wrong answers. "
            "Set PIPELINE_API_KEY, or leave out --corrections."
        )
    app = create_app(folder, limits, key, corrections, origins, log_file)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise PipelineError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from error
    port = listener.getsockname()[1]
    if not (key or _is_loopback(host)):
        log.warning("Anyone who can reach this machine can use the service. Set PIPELINE_API_KEY to require a key")
    log.info("Serving %s at http://%s:%d", folder, f"[{host}]" if ":" in host else host, port)
    server = Server(
        uvicorn.Config(
            app, http=Connection, backlog=BACKLOG, log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS + 2
        )
    )
    with listener:
        if threading.current_thread() is not threading.main_thread():
            server.run([listener])
            return
        # Once it has stopped, uvicorn raises the signal again, which by default would make a clean stop look a failure.
        before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
        server.run([listener])
        for number, handler in before.items():
            signal.signal(number, handler)
