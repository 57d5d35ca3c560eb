"""The server's paths."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from kfvision import __version__
from kfvision.server import open_inference, openapi
from kfvision.server.answering import Answerer
from kfvision.server.front import Front, error_response
from kfvision.server.metrics import Metrics

LIVE, READY = "/v2/health/live", "/v2/health/ready"

# They say nothing about the model, and neither a probe nor a browser has the token.
_OPEN_PATHS = LIVE, READY, "/ping", "/health", "/", "/docs", "/openapi.json"
_MODEL, _VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_CALLER_GONE = 499  # as nginx counts it


def build_app(answerer: Answerer, is_ready: Callable[[], bool], token: str | None, metrics: Metrics) -> ASGIApp:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # its logs would hold parts of requests
    )

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return error_response(error.detail, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def count_as_gone(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=_CALLER_GONE)

    @app.post("/predict", openapi_extra=openapi.PREDICT)
    async def predict(request: Request) -> Response:
        """Send one image or video as the body, or several as a form. Each gets a prediction or an error, in order."""
        return await answerer.predict(request)

    @app.post("/invocations", openapi_extra=openapi.INVOCATIONS)
    async def invocations(request: Request) -> Response:
        """The same, with the JSON that MLflow's model server takes."""
        return await answerer.predict(request, is_json=True)

    @app.post(f"{_VERSION}/infer", openapi_extra=openapi.INFER)
    @app.post(f"{_MODEL}/infer", openapi_extra=openapi.INFER)
    async def infer(request: Request) -> Response:
        """The same, by the Open Inference Protocol. Tensors may also follow the JSON as binary data."""
        return await answerer.infer(request)

    @app.get(_VERSION)
    @app.get(_MODEL)
    async def model_metadata(request: Request) -> dict[str, Any]:
        """The version that answers, with its inputs and outputs."""
        with answerer.model_for(request) as model:
            return open_inference.model_metadata(model.name, model.version, answerer.columns(model))

    @app.get(f"{_VERSION}/ready")
    @app.get(f"{_MODEL}/ready")
    async def model_ready(request: Request) -> Response:
        """Whether this model, or this version of it, answers."""
        with answerer.model_for(request) as model:
            return readiness(name=model.name)

    @app.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        """kfvision's version, and the extensions of the protocol that it has."""
        return {"name": "kfvision", "version": __version__, "extensions": open_inference.EXTENSIONS}

    @app.get(LIVE)
    async def live() -> dict[str, bool]:
        """For a liveness probe. It also answers while the model loads, and while the server is full."""
        return {"live": True}

    @app.get("/health", include_in_schema=False)  # MLflow's two
    @app.get("/ping", include_in_schema=False)
    @app.get(READY)
    async def ready() -> Response:
        """For a readiness probe: 503 until the model has answered a trial file, and once the server is stopping."""
        return readiness(live=True)  # the protocol's text has this key, and KServe's client reads `ready`

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics(request: Request) -> Response:
        """In Prometheus's format."""
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"Content-Type": kind})

    def readiness(**more: object) -> Response:
        now = is_ready()
        return JSONResponse({**more, "ready": now}, HTTPStatus.OK if now else HTTPStatus.SERVICE_UNAVAILABLE)

    spec = openapi.describe(app, _OPEN_PATHS if token else None)

    @app.get("/openapi.json")
    async def specification() -> Response:
        return JSONResponse(spec)

    @app.get("/")
    @app.get("/docs")
    async def page() -> Response:
        return HTMLResponse(openapi.page(spec))

    return Front(app, token, _OPEN_PATHS, metrics)
