"""The routes, and `pipeline serve`."""

import asyncio
import base64
import hashlib
import ipaddress
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException as AnyHTTPException

from pipeline.answers.prediction import Dish, Prediction
from pipeline.data.images import TooLarge, Unreadable
from pipeline.errors import PipelineError
from pipeline.serving.gate import Gate, Limits, refusal
from pipeline.serving.live import LiveExport

log = logging.getLogger(__name__)

PAGE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
LOOK_EVERY = 0.5


class Error(BaseModel):
    error: str


class Health(BaseModel):
    status: str
    run: str
    dishes: int


def _policy() -> str:
    """The page may run its own script and style, and talk to this service, and do nothing else."""
    digests = {
        tag: base64.b64encode(hashlib.sha256(re.findall(f"<{tag}>(.*)</{tag}>", PAGE, re.DOTALL)[0].encode()).digest())
        for tag in ("script", "style")
    }
    own = "; ".join(f"{tag}-src 'sha256-{digest.decode()}'" for tag, digest in digests.items())
    return f"default-src 'none'; img-src blob: data:; connect-src 'self'; {own}"


def create_app(folder: Path, limits: Limits, key: str | None = None) -> FastAPI:
    live, workers = LiveExport(folder, limits.max_pixels), ThreadPoolExecutor(2)

    async def follow() -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            await asyncio.to_thread(live.refresh)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(follow())
        yield
        following.cancel()

    # FastAPI's own pages for the description load their scripts from elsewhere, so only the JSON is served.
    app = FastAPI(
        title="pipeline", summary="Recognise the dish in a photo.", docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.add_middleware(Gate, limits=limits, key=key)

    @app.exception_handler(AnyHTTPException)
    async def refuse(_: Request, error: AnyHTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        return refusal(422, "Send one image file in the form field 'photo'. If you give 'top', it must be 1 or more.")

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return refusal(500, "The service failed on this request. Its log has the cause.")

    @app.get("/", response_class=HTMLResponse, summary="A page to try the model on")
    async def page() -> HTMLResponse:
        return HTMLResponse(PAGE, headers={"Content-Security-Policy": _policy()})

    @app.get("/healthz", summary="Whether the service is up")
    async def health() -> Health:
        return Health(status="ok", run=live.exported.description.run, dishes=len(live.exported.description.labels))

    @app.get("/menu", summary="The dishes that it chooses among", responses={401: {"model": Error}})
    async def menu() -> list[Dish]:
        return live.exported.description.dishes

    failures: dict[int | str, dict[str, Any]] = {code: {"model": Error} for code in (400, 401, 408, 413, 422, 503)}

    @app.post("/predict", summary="Recognise one photo", responses=failures, response_model_exclude_none=True)
    async def predict(photo: UploadFile, top: Annotated[int, Query(ge=1)] = 5) -> Prediction:
        try:
            return await asyncio.wrap_future(
                workers.submit(lambda: live.predict(photo.file.read(), photo.filename or "", top))
            )
        except Unreadable as fault:
            raise HTTPException(
                413 if isinstance(fault, TooLarge) else 400, f"The photo cannot be used: {fault}."
            ) from fault

    return app


def serve(folder: Path, host: str, port: int, limits: Limits) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in hand."""
    app = create_app(folder, limits, key := os.environ.get("PIPELINE_API_KEY"))
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise PipelineError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from error
    address, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(address).is_loopback):
        log.warning("Anyone who can reach this machine can use the service. Set PIPELINE_API_KEY to require a key")
    log.info("Serving %s at http://%s:%d", folder, f"[{host}]" if ":" in host else host, port)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=30))
    with listener:
        if threading.current_thread() is not threading.main_thread():
            server.run([listener])
            return
        # Once it has stopped, uvicorn raises the signal again, which by default would make a clean stop look a failure.
        before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
        server.run([listener])
        for number, handler in before.items():
            signal.signal(number, handler)
