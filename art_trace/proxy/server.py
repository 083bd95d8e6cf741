"""Routes and guards of the loopback server."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web

from art_trace.proxy import chat_replies
from art_trace.proxy.backend import Backend, ProviderError, Question
from art_trace.wire import chat

MAX_BODY_BYTES = 64 * 2**20

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@asynccontextmanager
async def serving(backend: Backend) -> AsyncIterator[str]:
    """Answer calls from `backend` on a free loopback port, and yield the server's URL."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_guard])
    app.router.add_get("/health", _health)
    for prefix in ("", "/t/{trajectory}"):
        app.router.add_post(f"{prefix}/v1/chat/completions", partial(_chat_completions, backend))
    # Cancelling the handler of a client that has left is what stops its sampling.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@web.middleware
async def _guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        # A web page can reach loopback too, directly or by pointing its own name at it.
        if "Origin" in request.headers or not _LOOPBACK_HOST.fullmatch(request.host):
            raise ProviderError("This server answers only programs on its machine.", status=403)
        return await handler(request)
    except ProviderError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = ProviderError(f"The body is over {MAX_BODY_BYTES // 2**20} MB.", status=413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        message = f"The policy answers POST /v1/chat/completions, not {request.method} "
        refusal = ProviderError(message + request.path, status=error.status)
    return web.json_response(chat_replies.error_body(refusal), status=refusal.status)


async def _health(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


async def _chat_completions(backend: Backend, request: web.Request) -> web.StreamResponse:
    body = await _json_object(request)
    # Parsing passes over what has the wrong shape, which suits recording but not answering.
    for name in ("messages", "tools"):
        items = body.get(name) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ProviderError(f"'{name}' must be a list of objects.", param=name)
    call = chat.parse_request(body)
    call.id = request.headers.get("x-art-call", call.id)
    call.trajectory_id = request.match_info.get("trajectory", "")
    call.response_id = f"chatcmpl-{call.id}"
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    question = Question(call, stream=body.get("stream") is True, is_retry=is_retry)
    headers = {"x-art-trajectory": call.trajectory_id} if call.trajectory_id.isalnum() else {}
    encoder = chat_replies.ReplyEncoder(call, backend.token_bytes)
    async with aclosing(backend.answer(question)) as growth:
        if question.stream:
            return await _stream(request, encoder, growth, headers)
        async for _ in growth:
            pass
    return web.json_response(encoder.completion(), headers=headers)


async def _json_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ProviderError(f"The body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise ProviderError("The body must be a JSON object.")
    return body


async def _stream(
    request: web.Request,
    encoder: chat_replies.ReplyEncoder,
    growth: AsyncGenerator[None],
    headers: dict[str, str],
) -> web.StreamResponse:
    # Headers wait for the first token, so that a refusal still has its own status.
    await anext(growth)
    response = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        await response.write(_events(encoder.growth()))
        try:
            async for _ in growth:
                await response.write(_events(encoder.growth()))
        except ProviderError as error:
            await response.write_eof(_events([chat_replies.error_body(error)]))
        else:
            await response.write_eof(_events(encoder.ending()) + b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # The client has left; closing the generator tells the back end.
    return response


def _events(chunks: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()
