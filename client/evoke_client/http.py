"""Carries calls over HTTP. Each is one request, whose answer is a stream of server-sent events."""

import asyncio
import json
import os
import ssl
import uuid
from typing import Any, TypeVar, cast

import httpx2

from evoke_client.api import limits, wire
from evoke_client.api.calls import Call
from evoke_client.api.results import Progress, Reply
from evoke_client.errors import EvokeError, InputError, UnavailableError
from evoke_client.files.encodings import decode_text
from evoke_client.files.reading import PACKED, Decoded
from evoke_client.retries import Backoff, ResumedStream
from evoke_client.transport import Emit, Profile

T = TypeVar("T")

_TIMEOUT = httpx2.Timeout(60, connect=10)  # a server that is at work sends a comment every few seconds
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4)  # uvicorn's is 5 s
_GATEWAY_STATUSES = (502, 503, 504)
_DATA = "data: "


class _Interrupted(Exception):
    """The answer did not arrive, so the call may or may not have been applied."""


class HttpTransport:
    def __init__(
        self, address: str, api_key: str | None, tenant: str | None, tls_ca: str | os.PathLike[str] | None
    ) -> None:
        self._address = address
        self._tenant = tenant
        self._http = httpx2.AsyncClient(
            base_url=_base_url(address),
            headers=_authorization(api_key),
            verify=_trusting(tls_ca) if tls_ca else True,
            timeout=_TIMEOUT,
            limits=_LIMITS,
        )

    async def profile(self) -> Profile:
        """It is a client's first request, so it is not tried again: a wrong address must fail at once."""
        request = self._http.build_request("GET", f"{wire.PATH}/profile", params={"tenant": self._tenant or ""})
        try:
            return cast(Profile, wire.decode(Profile, await self._exchange(request, None), "the profile"))
        except _Interrupted as error:
            raise UnavailableError(f"nothing answers at {self._address} ({error})") from None

    async def run(self, call: Call[T], emit: Emit | None = None) -> T:
        body = wire.as_body(call)
        limits.check_bytes("the request", len(body), limits.BODY_BYTES)
        request = self._http.build_request(
            "POST",
            f"{wire.PATH}/{type(call).__name__}",
            params={"events": emit is not None},
            headers={wire.REQUEST_ID: uuid.uuid4().hex, "content-type": "application/json"},
            content=body,
        )
        stream = ResumedStream(emit) if emit else None
        result = wire.decode(wire.result_type(call), await self._retrying(request, stream), "the result")
        if stream and isinstance(result, Reply):  # one from the log has no events
            stream.continue_with(result.text)
        return cast(T, result)

    async def decode(self, data: bytes, name: str, encoding: str | None) -> Decoded:
        """The server reads PDFs and Office files, since their libraries are large. It keeps nothing of them."""
        if not data.startswith(PACKED):
            return await asyncio.to_thread(decode_text, data, name, encoding)
        limits.check_bytes(name, len(data), limits.BODY_BYTES)
        request = self._http.build_request("PUT", f"{wire.PATH}/text", params={"name": name}, content=data)
        text, remark = await self._retrying(request, None)
        return text, remark

    async def close(self) -> None:
        await self._http.aclose()

    async def _retrying(self, request: httpx2.Request, stream: ResumedStream | None) -> Any:
        """An error that the service itself reports is final: it has already tried its other engines."""
        backoff = Backoff()
        while True:
            try:
                return await self._exchange(request, stream.begin() if stream else None)
            except _Interrupted as error:
                await asyncio.sleep(backoff.delay_after(UnavailableError(f"{self._address} did not answer ({error})")))

    async def _exchange(self, request: httpx2.Request, emit: Emit | None) -> Any:
        """Closing the connection is what cancels a call."""
        if self._http.is_closed:
            raise EvokeError("the client is closed")
        try:
            response = await self._http.send(request, stream=True)
            try:
                if response.status_code != 200:
                    await response.aread()
                    raise self._refusal(response)
                return await _result(response, emit)
            finally:
                await response.aclose()
        except httpx2.TransportError as error:
            raise _Interrupted(str(error) or type(error).__name__) from None

    def _refusal(self, response: httpx2.Response) -> Exception:
        try:
            fields = response.json()["error"]
            if fields["type"].endswith("Error"):
                return wire.decode_error(fields)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        status = f"{response.status_code} {response.reason_phrase}"
        if response.status_code in _GATEWAY_STATUSES:
            return _Interrupted(status)
        return EvokeError(f"{self._address} answered {status}: check the address, any proxy, and the server's version")


async def _result(response: httpx2.Response, emit: Emit | None) -> Any:
    """It reads to the end, so that the connection can be used again."""
    last: dict[str, Any] = {}
    async for line in response.aiter_lines():
        if line.startswith(_DATA):
            last = json.loads(line.removeprefix(_DATA))
            if emit and "text" in last:
                emit(last["text"])
            elif emit and "progress" in last:
                emit(wire.decode(Progress, last["progress"], "the progress"))
    if "error" in last:
        raise wire.decode_error(last["error"])
    if "result" not in last:
        raise _Interrupted("the answer ended without a result")
    return last["result"]


def _base_url(address: str) -> httpx2.URL:
    """It also takes the base URL of OpenAI's clients, which ends in /v1."""
    try:
        url = httpx2.URL(address.rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535:
            return url
    except httpx2.InvalidURL:
        pass
    raise InputError(f"{address!r} is not an address such as http://HOST:8000")


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key must be printable ASCII")
    return {"authorization": f"Bearer {key}"} if key else {}


def _trusting(tls_ca: str | os.PathLike[str]) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(tls_ca))
    except OSError as error:
        raise InputError(f"cannot use {tls_ca} as a certificate: {error.strerror}") from None
