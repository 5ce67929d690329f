"""The routes. A request is checked and encoded here, and then runs in the worker's engine."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi import Response as HttpResponse
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tarry.checkpoint.model import AnyModel
from tarry.conversation.encoding import Prompt
from tarry.engine.options import Sampling
from tarry.engine.sampling import NotFiniteError
from tarry.engine.sequence import Sequence
from tarry.errors import TarryError
from tarry.generation.completion import Completion
from tarry.generation.prompts import PromptTooLongError
from tarry.generation.request import Request
from tarry.generation.text import chat_options
from tarry.serving.guards import Access, bearer_token, error_response
from tarry.serving.metrics import Metrics
from tarry.serving.requests import Body, ChatBody, CompletionBody, HttpError
from tarry.serving.responses import ChatResponse, CompletionResponse, Echo, Json, Response
from tarry.serving.settings import BODY_BYTES, LOGPROB_VALUES, ServerSettings
from tarry.serving.worker import Job, Worker

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, model: AnyModel, settings: ServerSettings) -> None:
        self.model, self.settings, self.metrics = model, settings, Metrics()
        self.worker = Worker(model, settings, self.metrics)
        self._created, self._choices = int(time.time()), 0  # the choices of all requests in progress

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_api_route("/health", self.health, methods=["GET", "HEAD"])
        app.add_api_route("/metrics", self.report_metrics)
        app.add_api_route("/v1/models", self.list_models)
        app.add_api_route("/v1/models/{name:path}", self.describe_model)
        app.add_api_route("/v1/chat/completions", self.chat, methods=["POST"])
        app.add_api_route("/v1/completions", self.complete, methods=["POST"])
        for kind in (HttpError, HTTPException, TarryError, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _handle_error)
        app.add_middleware(Access, self.settings, self.metrics)
        if origins := self.settings.allowed_origins:
            app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        return app

    async def health(self) -> HttpResponse:
        if not self.worker.is_alive:
            raise HttpError(503, "the engine has stopped; restart the server")
        return JSONResponse({"status": "ok"})

    async def report_metrics(self) -> HttpResponse:
        return HttpResponse(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def list_models(self) -> Json:
        return {"object": "list", "data": [await self.describe_model(self.settings.name)]}

    async def describe_model(self, name: str) -> Json:
        self._check_name(name)
        standard = {"id": self.settings.name, "object": "model", "created": self._created, "owned_by": "tarry"}
        return standard | {"max_model_len": self.worker.context, "budget_range": self.model.budget_range}

    async def chat(self, http: HttpRequest) -> HttpResponse:
        return await self._answer(http, ChatBody, ChatResponse)

    async def complete(self, http: HttpRequest) -> HttpResponse:
        return await self._answer(http, CompletionBody, CompletionResponse)

    async def _answer(self, http: HttpRequest, kind: type[Body], response_kind: type[Response]) -> HttpResponse:
        arrived, body = time.monotonic(), kind.parse(await self._read_body(http))
        self._check_name(body.model)
        await self.health()
        # Even a server that asks for no key keeps apart the caches of clients that send different ones.
        salt = hashlib.sha256(json.dumps([bearer_token(http.headers), body.cache_salt]).encode()).hexdigest()
        options = {"speculate": self.settings.speculate, "cache_salt": salt} | body.options()
        sampling = Sampling.of(chat_options(self.model, options))
        choices = sampling.n * len(body.prompts())
        with self._place_in_queue(choices):
            sequences, response = await run_in_threadpool(self._prepare, body, sampling, response_kind)
        job = Job(sequences, body.stream, arrived)
        if body.stream:
            return _EventStream(self, job, _events(job, response, body.stream_options.include_usage))
        with self.running(job):
            watcher = asyncio.create_task(self._cancel_on_disconnect(http, job))
            while None in response.endings:
                response.add(await job.wait())
            watcher.cancel()
        if response.error or "cancelled" in response.endings:
            raise _as_http_error(response.error or ClientDisconnect())
        return JSONResponse(response.whole())

    def _prepare(
        self, body: Body, sampling: Sampling, kind: type[Response]
    ) -> tuple[list[list[Sequence[Completion]]], Response]:
        echo, given = isinstance(body, CompletionBody) and body.echo, body.prompts()
        budget = self.settings.budget if body.budget is None else body.budget
        scores_prompt = echo and sampling.logprobs is not None
        follows_load = body.budget is None and "seed" not in body.options() and not scores_prompt
        request = Request(
            self.model, sampling, budget, self.worker.context, scores_prompt=scores_prompt, follows_load=follows_load
        )
        is_ids = isinstance(body, CompletionBody) and not isinstance(given[0], str)
        prompts = [request.checked(Prompt(each)) if is_ids else request.encode(each) for each in given]
        if sampling.logprobs is not None:
            tokens = sum(min(len(x.ids) * echo + sampling.max_new_tokens, request.context) for x in prompts)
            if tokens * sampling.n * (1 + sampling.logprobs) > LOGPROB_VALUES:
                raise HttpError(400, f"this could return over {LOGPROB_VALUES:,} log-probabilities; ask for fewer")
        echoes = [Echo.of(request.tokenizer, each) for each in given] if echo else None
        return list(map(request.sequences, prompts)), kind(self.settings.name, request, prompts, echoes)

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """The job had its place in the queue while it was prepared, so it is not refused here."""
        self._choices += len(job.choices)
        self.worker.submit(job)
        try:
            yield
        finally:
            self._choices -= len(job.choices)
            self.worker.cancel(job)

    @contextmanager
    def _place_in_queue(self, choices: int) -> Iterator[None]:
        if choices > (most := self.settings.max_batch + self.settings.max_queue):
            raise HttpError(400, f"the request has {choices} choices, and the server holds {most}; split it")
        if self._choices + choices > most:
            raise HttpError(503, "the server's queue is full; try again soon", "queue_full")
        self._choices += choices
        try:
            yield
        finally:
            self._choices -= choices

    async def _read_body(self, http: HttpRequest) -> bytes:
        too_large = HttpError(413, f"the body has over {BODY_BYTES:,} bytes; shorten it", "body_too_large")
        if int(http.headers.get("content-length", 0)) > BODY_BYTES:
            raise too_large
        content = bytearray()
        try:
            async with asyncio.timeout(self.settings.stall_seconds):
                async for part in http.stream():
                    if len(content := content + part) > BODY_BYTES:
                        raise too_large
        except TimeoutError:
            raise HttpError(408, f"the body took over {self.settings.stall_seconds:g} seconds; send it again") from None
        return bytes(content.removeprefix(b"\xef\xbb\xbf"))  # Windows' tools write a byte-order mark.

    async def _cancel_on_disconnect(self, http: HttpRequest, job: Job) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.worker.cancel(job)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, "", self.settings.name):
            message = f"there is no model {name!r:.100} here; ask for {self.settings.name!r}"
            raise HttpError(404, message, "model_not_found", "model")


class _EventStream(StreamingResponse):
    def __init__(self, service: Service, job: Job, events: AsyncIterator[str]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # nginx would hold the chunks back.
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._service, self._job = service, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.running(self._job):
            await super().__call__(scope, receive, send)


async def _events(job: Job, response: Response, include_usage: bool) -> AsyncIterator[str]:
    def event(data: Any) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    while None in response.endings:
        chunks = response.chunks(await job.wait())
        if text := "".join(event(chunk | ({"usage": None} if include_usage else {})) for chunk in chunks):
            yield text
    if response.error:
        yield event(_as_http_error(response.error).body)
    elif include_usage:
        yield event(response.chunk([]) | {"usage": response.usage()})
    yield "data: [DONE]\n\n"


async def _handle_error(_: HttpRequest, error: Exception) -> HttpResponse:
    """It is async because Starlette runs a sync handler in the thread pool, behind prompts that are being encoded."""
    return error_response(_as_http_error(error))


def _as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail)
    if isinstance(error, ClientDisconnect):
        return HttpError(499, "the client went away")  # nginx's status for it, which only the metrics see
    if isinstance(error, TarryError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return HttpError(500 if isinstance(error, NotFiniteError) else 400, f"{error!s:.1000}", code)
    logger.error("a request failed: %r", error)
    return HttpError(500, "the request failed inside the server; its log has the cause")
