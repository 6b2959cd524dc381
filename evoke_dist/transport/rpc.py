"""Shared gRPC code: builds stubs and handlers from a proto, authenticates calls, and maps errors to statuses."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor

from evoke_client import errors
from evoke_client.errors import EvokeError, UnavailableError

Serializers = tuple[Callable[[Any], bytes], Callable[[bytes], Any]]  # (serialize, deserialize)
_Overrides = Mapping[str, Serializers]  # by message name
Handler = Callable[[Any, grpc.ServicerContext], Any]

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_STATUSES: dict[type[EvokeError], grpc.StatusCode] = {  # a subclass must come before its base class
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.AccessError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.FencedError: grpc.StatusCode.ABORTED,
    errors.StoreFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DamagedError: grpc.StatusCode.DATA_LOSS,
    errors.StoreError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    EvokeError: grpc.StatusCode.INTERNAL,
}
_ERROR_TRAILER = "evoke-error"  # holds the error's class name, because several classes share a status code
_log = logging.getLogger(__name__)


class Stub:
    """Calls a service's methods by name. `overrides` replaces the serializers of some message types."""

    def __init__(
        self, channel: grpc.Channel, service: ServiceDescriptor, peer: str, key: str, overrides: _Overrides
    ) -> None:
        self._peer, self._metadata = peer, [("authorization", f"Bearer {key}")] if key else []
        self._methods = {
            name: getattr(channel, kind)(f"/{service.full_name}/{name}", serialize, deserialize)
            for name, kind, (serialize, _), (_, deserialize) in _methods(service, overrides)
        }

    def call(self, method: str, request: Any, timeout_seconds: float | None) -> Any:
        with self._translating_errors():
            return self._methods[method](request, timeout_seconds, self._metadata)

    def stream(self, method: str, request: Any, timeout_seconds: float | None) -> Generator[Any, None, None]:
        with self._translating_errors():
            responses = self._methods[method](request, timeout_seconds, self._metadata)
            try:
                yield from responses
            finally:
                responses.cancel()

    @contextlib.contextmanager
    def started(self, method: str, request: Any, timeout_seconds: float) -> Iterator[Callable[[], bool]]:
        """Starts a call in the background. Yields a function that says whether it is done, and raises if it failed."""
        call = self._methods[method].future(request, timeout_seconds, self._metadata)

        def ended() -> bool:
            with self._translating_errors():
                return call.done() and call.result() is not None

        try:
            yield ended
        finally:
            call.cancel()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata() or ()
            kind = getattr(errors, dict(trailers).get(_ERROR_TRAILER, ""), None)
            if isinstance(kind, type) and issubclass(kind, EvokeError):
                raise kind(error.details()) from None
            raise UnavailableError(f"{self._peer} did not answer ({error.code().name})") from None


def handlers(
    service: ServiceDescriptor, implement: Callable[[str], Handler], overrides: _Overrides
) -> grpc.GenericRpcHandler:
    """Builds a service's handlers. `implement` maps a method name to its function; streams must be generators."""
    by_name = {
        name: getattr(grpc, f"{kind}_rpc_method_handler")(_with_statuses(implement(name)), deserialize, serialize)
        for name, kind, (_, deserialize), (serialize, _) in _methods(service, overrides)
    }
    return grpc.method_handlers_generic_handler(service.full_name, by_name)


class AuthInterceptor(grpc.ServerInterceptor):
    """Calls `check(method, authorization)` before any message is read, and rejects the call if that raises."""

    def __init__(self, check: Callable[[str, str], object]) -> None:
        self._check = check

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            self._check(handler_call_details.method, authorization(handler_call_details.invocation_metadata))
        except EvokeError as error:
            refusal = error
            return grpc.stream_stream_rpc_method_handler(lambda _, context: _abort(context, refusal))
        return continuation(handler_call_details)


def authorization(metadata: Any) -> str:
    return str(dict(metadata).get("authorization", ""))


def _methods(service: ServiceDescriptor, overrides: _Overrides) -> Iterator[tuple[str, str, Serializers, Serializers]]:
    """Yields each method's name, call type (such as unary_stream), request serializers and response serializers."""

    def serializers(descriptor: Any) -> Serializers:
        message = message_factory.GetMessageClass(descriptor)
        return overrides.get(descriptor.name) or (message.SerializeToString, message.FromString)

    for method in service.methods:
        ends = ("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))
        yield method.name, "_".join(ends), serializers(method.input_type), serializers(method.output_type)


def _with_statuses(handler: Handler) -> Handler:
    @contextlib.contextmanager
    def statuses(context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except EvokeError as error:
            _abort(context, error)
        except grpc.RpcError:  # the client disconnected
            raise
        except Exception as error:
            _log.exception("a call failed")
            _abort(context, UnavailableError(f"the server failed: {type(error).__name__}: {error}"))

    def streamed(responses: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with statuses(context):
            yield from responses

    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        with statuses(context):
            response = handler(request, context)
        return streamed(response, context) if inspect.isgenerator(response) else response

    return handle


def _abort(context: grpc.ServicerContext, error: EvokeError) -> Any:
    named = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    context.set_trailing_metadata(((_ERROR_TRAILER, named.__name__),))
    context.abort(next(status for kind, status in _STATUSES.items() if isinstance(error, kind)), str(error)[:1000])
