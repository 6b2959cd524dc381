"""What all of the gRPC services share: their methods from their protos, their keys, and errors as statuses."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor

from evoke_dist import errors
from evoke_dist.errors import EvokeError, UnavailableError

Serializers = tuple[Callable[[Any], bytes], Callable[[bytes], Any]]  # to bytes, and from them
Handler = Callable[[Any, grpc.ServicerContext], Any]

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_STATUSES: dict[type[EvokeError], grpc.StatusCode] = {  # a kind comes before its base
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
_KIND = "evoke-error"  # a trailer with the name of the error's class, which a status is too coarse for
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Method:
    name: str
    kind: str  # as gRPC spells it: unary_unary, stream_unary...
    request: Serializers
    response: Serializers


class Stub:
    """Calls a service's methods by name."""

    def __init__(
        self, channel: grpc.Channel, service: ServiceDescriptor, who: str, key: str, special: Mapping[str, Serializers]
    ) -> None:
        self._who, self._metadata = who, [("authorization", f"Bearer {key}")] if key else []
        self._methods = {
            each.name: getattr(channel, each.kind)(
                f"/{service.full_name}/{each.name}", each.request[0], each.response[1]
            )
            for each in _methods(service, special)
        }

    def call(self, method: str, request: Any, timeout_seconds: float | None) -> Any:
        with self._errors():
            return self._methods[method](request, timeout_seconds, self._metadata)

    def stream(self, method: str, request: Any, timeout_seconds: float | None) -> Generator[Any, None, None]:
        with self._errors():
            responses = self._methods[method](request, timeout_seconds, self._metadata)
            try:
                yield from responses
            finally:
                responses.cancel()

    @contextlib.contextmanager
    def started(self, method: str, request: Any, timeout_seconds: float) -> Iterator[Callable[[], bool]]:
        """Begins a call. Gives a function that says whether it has ended, and raises if it has failed."""
        call = self._methods[method].future(request, timeout_seconds, self._metadata)

        def ended() -> bool:
            with self._errors():
                return call.done() and call.result() is not None

        try:
            yield ended
        finally:
            call.cancel()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata() or ()
            kind = getattr(errors, dict(trailers).get(_KIND, ""), None)
            if isinstance(kind, type) and issubclass(kind, EvokeError):
                raise kind(error.details()) from None
            raise UnavailableError(f"{self._who} did not answer ({error.code().name})") from None


def handlers(
    service: ServiceDescriptor, implement: Callable[[str], Handler], special: Mapping[str, Serializers]
) -> grpc.GenericRpcHandler:
    """`implement` gives each method by its name. One that streams must return a generator."""
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {
            each.name: getattr(grpc, f"{each.kind}_rpc_method_handler")(
                _with_statuses(implement(each.name)), each.request[1], each.response[0]
            )
            for each in _methods(service, special)
        },
    )


class Gate(grpc.ServerInterceptor):
    """Refuses a call before any of its messages is read, if `check` raises for its method and its authorization."""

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


def _methods(service: ServiceDescriptor, special: Mapping[str, Serializers]) -> Iterator[_Method]:
    def serializers(descriptor: Any) -> Serializers:
        message = message_factory.GetMessageClass(descriptor)
        return special.get(descriptor.name) or (message.SerializeToString, message.FromString)

    for method in service.methods:
        ends = ("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))
        yield _Method(method.name, "_".join(ends), serializers(method.input_type), serializers(method.output_type))


def _with_statuses(handler: Handler) -> Handler:
    @contextlib.contextmanager
    def statuses(context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except EvokeError as error:
            _abort(context, error)
        except grpc.RpcError:  # the caller has gone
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
    context.set_trailing_metadata(((_KIND, named.__name__),))
    context.abort(next(status for kind, status in _STATUSES.items() if isinstance(error, kind)), str(error)[:1000])
