"""Who may call the server, and how long a connection may stall."""

import asyncio
import secrets
from typing import Any

from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from tarry.serving.metrics import Metrics
from tarry.serving.requests import HttpError
from tarry.serving.settings import ServerSettings


def error_response(error: HttpError) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Access:
    """Middleware that checks the origin and the key before any body is read, and counts responses."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def count(status: int) -> None:
            route = getattr(scope.get("route"), "path", "none")  # A client's own paths would be unbounded labels.
            self._metrics.responses.labels(route, status).inc()

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        try:
            await (error_response(refusal) if refusal else self._app)(scope, receive, count_and_send)
        except Exception:  # FastAPI answers an unexpected error outside all middleware.
            count(500)
            raise

    def _refusal(self, path: str, headers: Headers) -> HttpError | None:
        """CORS would only hide the answer from a page. Browsers name their origin in every POST, so it is refused."""
        allowed, keys = self._settings.allowed_origins, self._settings.api_keys
        if "origin" in headers and "*" not in allowed and headers["origin"] not in allowed:
            return HttpError(403, "this web origin may not call the server; start it with --allow-origin")
        given = bearer_token(headers).encode()
        if not keys or path == "/health" or any(secrets.compare_digest(given, key.encode()) for key in keys):
            return None
        return HttpError(401, "the API key is missing or wrong; send it as a bearer token", "invalid_api_key")


class StallingProtocol(H11Protocol):
    """Drops a connection that sends no whole request or reads nothing. uvicorn would wait for either without end."""

    def __init__(self, *arguments: Any, stall_seconds: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._stall_seconds = stall_seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # A response then adds nothing to the buffer until that is empty.
        self._check(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        awaits_client = unsent or self.cycle is None or self.cycle.response_complete
        state = (unsent, self.cycle) if awaits_client else None
        if state is not None and state == before:
            self.transport.abort()
        self._timer: asyncio.TimerHandle = self.loop.call_later(self._stall_seconds, self._check, state)
