"""The routes."""

import asyncio
import base64
import hashlib
import io
import re
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, Form, HTTPException, Query, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response
from fastapi.security import APIKeyHeader, HTTPBearer
from PIL import Image
from pydantic import BaseModel
from starlette import formparsers
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.routing import Match

from pipeline.data.images import TooLarge, Unreadable
from pipeline.data.manifest import Correction
from pipeline.encoders.description import Frame
from pipeline.scoring.prediction import Dish, Prediction
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.gate import Gate, Limits, is_from_another_site, refusal
from pipeline.serving.live import LiveExport
from pipeline.serving.log import ServiceLog
from pipeline.utils.errors import Damaged, PipelineError, Unwritable, some
from pipeline.utils.version import VERSION

T = TypeVar("T")
LOOK_EVERY, LONGEST_PAGE, LARGEST_ID = 0.5, 1000, 2**62
ERRORS = {
    400: "The file is no readable image, or the form is malformed",
    401: "The service has a key, and the request lacks it",
    403: "A page on another site sent it, and --allow-origin does not name that site",
    404: "The service was started without --corrections, or has no such correction",
    408: "The upload stalled, or took too long",
    413: "The upload or the photo is past a limit",
    422: "A form field or a parameter is missing, repeated, unknown or wrong",
    500: "The service failed",
    503: "The queue is full",
    507: "The folder of corrections is full or gone, or cannot be written",
}
NO_SUCH_CORRECTION = "No correction has this id. GET /corrections lists them."
SMALL = Frame(132, crop=True)
UPLOADING = (400, 401, 408, 413, 422, 500, 503)

# Starlette would read bytes that are not UTF-8 as Latin-1, and so invent a name. This marks them, and they are refused.
vars(formparsers)["_user_safe_decode"] = lambda content, *_: content.decode(errors="replace")


class Error(BaseModel):
    error: str


class Health(BaseModel):
    status: str
    run: str
    dishes: int
    menu: str
    """A digest that changes whenever the menu does."""
    corrections: bool


@dataclass(frozen=True)
class Answer(Prediction):
    id: str = ""
    """What the log knows this answer by."""
    model: str = ""
    """The identity of the run that gave it."""


class Stored(BaseModel):
    id: int
    dishes: list[str]
    time: datetime
    photo: str
    """The same for every correction of one file."""

    @classmethod
    def of(cls, correction: Correction) -> "Stored":
        time = datetime.fromtimestamp(correction.time, UTC)
        return cls(id=correction.id, dishes=correction.dishes, time=time, photo=correction.file)


class Saved(Stored):
    removed: list[str] | None = None
    """Those of its dishes that were taken off the menu, and stay off."""


def _page() -> tuple[str, str]:
    """With its policy: it may run its own script and style, and talk to this service, and do nothing else."""
    page, policy = Path(__file__).with_name("page.html"), "default-src 'none'; img-src data:; connect-src 'self'"
    text = page.read_text(encoding="utf-8")
    for tag, suffix in (("script", ".js"), ("style", ".css")):
        content = page.with_suffix(suffix).read_text(encoding="utf-8")
        text = text.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
    return text, policy


def _guarded(*statuses: int) -> dict[str, Any]:
    """How a route behind the `Gate` is described. The gate itself checks the key."""
    about = "The PIPELINE_API_KEY that the service was started with, if any"
    schemes = (
        HTTPBearer(description=about, auto_error=False),
        APIKeyHeader(name="X-API-Key", description=about, auto_error=False),
    )
    return {
        "dependencies": [Depends(each) for each in (*schemes, _refuse_unknown_parameters)],
        "responses": {status: {"model": Error, "description": ERRORS[status]} for status in sorted({*statuses, 422})},
    }


def _origin(url: str) -> str:
    """As a browser writes it."""
    if not re.fullmatch(r"\*|https?://[^/\s]+/?", url := url.lower()):
        raise PipelineError(f"--allow-origin takes a site such as https://till.example:8443, with no path, not {url}.")
    return url.rstrip("/").removesuffix(":443" if url.startswith("https") else ":80")


def _refuse_unknown_parameters(request: Request) -> None:
    known = [each.name for each in request.scope["route"].dependant.query_params]
    if unknown := sorted(request.query_params.keys() - known):
        form = " 'only' and 'dish' are form fields." * bool({"only", "dish"} & set(unknown))
        raise HTTPException(422, f"This route takes no parameter {some(map(repr, unknown))[:200]}.{form}")


def _number(id_: str) -> int:
    return int(id_) if re.fullmatch(r"[0-9]{1,18}", id_) else 0


def _lines(fields: Sequence[str]) -> list[str]:
    return [line for field in fields for line in field.splitlines() if line.strip()]


def create_app(
    folder: Path,
    limits: Limits,
    key: str | None = None,
    corrections: Path | None = None,
    origins: Sequence[str] = (),
    log_file: Path | None = None,
) -> FastAPI:
    origins, (text, policy) = list(map(_origin, origins)), _page()
    live, workers = LiveExport(folder, limits.max_pixels), ThreadPoolExecutor(2)
    store = CorrectionStore(corrections, limits.corrections_bytes) if corrections else None
    log = ServiceLog(log_file) if log_file else None

    async def follow() -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            await asyncio.to_thread(live.refresh)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(follow())
        yield
        following.cancel()

    async def with_photo(request: Request, photo: UploadFile, work: Callable[[bytes], T], field: str) -> T:
        form = await request.form()
        if unknown := sorted(form.keys() - {"photo", field}):
            raise HTTPException(
                422, f"The form has the fields 'photo' and {field!r}, and no {some(map(repr, unknown))[:200]}."
            )
        if any("\ufffd" in str(text) for text in form.getlist(field)):
            raise HTTPException(422, f"The field {field!r} is not UTF-8. Send its text in that encoding.")
        if (count := len(form.getlist("photo"))) > 1:
            raise HTTPException(422, f"The field 'photo' holds {count} files. Send each in a request of its own.")
        try:
            return await asyncio.wrap_future(workers.submit(lambda: work(photo.file.read())))
        except Unreadable as fault:
            raise HTTPException(
                413 if isinstance(fault, TooLarge) else 400, f"The photo cannot be used: {fault}."
            ) from fault

    def stored() -> CorrectionStore:
        if not store:
            raise HTTPException(404, "The service was started without --corrections, so it stores nothing.")
        return store

    def refuse_other_sites(request: Request) -> None:
        if is_from_another_site(request.headers, origins):
            raise HTTPException(403, f"{ERRORS[403]}.")

    # FastAPI's own pages for the description load their scripts from elsewhere, so only the JSON is served.
    app = FastAPI(
        title="pipeline",
        summary="Recognise the dishes in a photo.",
        version=VERSION,
        servers=[{"url": "."}],
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.add_middleware(Gate, limits=limits, key=key)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(AnyHTTPException)
    async def refuse(request: Request, error: AnyHTTPException) -> Response:
        response = refusal(error.status_code, error.detail)
        if error.status_code == 405:  # The framework would name only the first route of this path.
            routes = (route for route in app.routes if route.matches(request.scope)[0] != Match.NONE)
            response.headers["Allow"] = ", ".join(
                sorted({each for route in routes for each in getattr(route, "methods", ())})
            )
        return response

    @app.exception_handler(PipelineError)
    async def decline(_: Request, error: PipelineError) -> Response:
        return refusal(507 if isinstance(error, Unwritable | Damaged) else 422, str(error))

    @app.exception_handler(RequestValidationError)
    async def explain(request: Request, error: RequestValidationError) -> Response:
        if request.method != "POST":
            return refusal(422, f"'before' is the id of a correction, and 'limit' is from 1 to {LONGEST_PAGE}.")
        return refusal(
            422, "Send one image file in the form field 'photo', and names as text. 'top' must be 1 or more."
        )

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return refusal(500, "The service failed on this request. Its log has the cause.")

    @app.head("/", include_in_schema=False)
    @app.get("/", response_class=HTMLResponse, summary="A page to try the model on")
    async def page() -> HTMLResponse:
        return HTMLResponse(text, headers={"Content-Security-Policy": policy})

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", summary="Whether the service is up, and what it serves")
    async def health() -> Health:
        about = live.exported.description
        return Health(status="ok", run=about.run, dishes=len(about.labels), menu=about.digest, corrections=bool(store))

    @app.get("/menu", summary="The dishes that it chooses among", **_guarded(401))
    async def menu() -> list[Dish]:
        return live.exported.description.dishes

    @app.post("/predict", summary="Recognise one photo", response_model_exclude_none=True, **_guarded(*UPLOADING))
    async def predict(
        request: Request,
        photo: UploadFile,
        only: Annotated[Sequence[str], Form(description="The dishes to choose among, one a line")] = (),
        top: Annotated[int, Query(ge=1)] = 5,
    ) -> Answer:
        def answer(content: bytes) -> Answer:
            exported = live.exported
            prediction = live.predict(content, photo.filename or "", top, _lines(only), exported)
            number, model = uuid.uuid4().hex, exported.description.run
            if log:
                log.answered(number, model, prediction, content)
            return Answer(**vars(prediction), id=number, model=model)

        return await with_photo(request, photo, answer, "only")

    @app.post(
        "/corrections",
        summary="Store a photo with its right answer",
        response_model_exclude_none=True,
        **_guarded(*UPLOADING, 403, 404, 507),
    )
    async def correct(
        request: Request,
        photo: UploadFile,
        dish: Annotated[Sequence[str], Form(description="A name, or off-menu. For a tray, repeat the field")] = (),
    ) -> Saved:
        refuse_other_sites(request)

        def keep(content: bytes) -> Saved:
            corrections, dishes, about = stored(), live.corrected(dish), live.exported.description
            ids = dict(zip(about.labels, about.ids or ()))
            correction = corrections.store(content, live.read(content).format, dishes, ids)
            if log:
                log.corrected(correction, content)
            return Saved(**vars(Stored.of(correction)), removed=live.removed(dishes) or None)

        return await with_photo(request, photo, keep, "dish")

    @app.get("/corrections", summary="The corrections, the latest first", **_guarded(401, 404, 422, 507))
    def listed(
        limit: Annotated[int, Query(ge=1, le=LONGEST_PAGE)] = 100,
        before: Annotated[int, Query(ge=0, le=LARGEST_ID, description="The last id of the page before")] = LARGEST_ID,
    ) -> list[Stored]:
        return list(map(Stored.of, stored().latest(limit, before)))

    @app.get(
        "/corrections/{id}/photo",
        summary="A small JPEG of its photo",
        response_class=Response,
        **_guarded(401, 404, 507),
    )
    def picture(id: str) -> Response:
        if not (content := stored().photo(_number(id))):
            raise HTTPException(404, NO_SUCH_CORRECTION)
        Image.fromarray(live.read(content, SMALL).pixels).save(small := io.BytesIO(), "JPEG")
        return Response(small.getvalue(), media_type="image/jpeg")

    @app.delete("/corrections/{id}", summary="Take a correction back", **_guarded(401, 403, 404, 507))
    def take_back(request: Request, id: str) -> Stored:
        refuse_other_sites(request)
        if not (correction := stored().take_back(_number(id))):
            raise HTTPException(404, NO_SUCH_CORRECTION)
        if log:
            log.withdrawn(correction)
        return Stored.of(correction)

    return app
