"""Connects `evoke inspect` and `evoke admin` to a service. It uses gRPC and not Ray, so the commands start quickly."""

import contextlib
import functools
import inspect
import operator
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2
from typer import Context, Option, Typer

from evoke_client.errors import InputError, UnavailableError
from evoke_client.files.reading import read_text
from evoke_dist.actors import instance
from evoke_dist.cli import options
from evoke_dist.config import GRPC_PORT, Settings, join_address, load_settings, split_address
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import rpc

_CONNECT_SECONDS = 1.5
_CALL_SECONDS = 120.0


class Remote:
    """A client of the Inspection, Admin and Health gRPC services."""

    def __init__(self, channel: grpc.Channel, address: str, key: str, tenant: str, as_json: bool) -> None:
        self.tenant, self.as_json = tenant, as_json
        services = (*pb.DESCRIPTOR.services_by_name.values(), health_pb2.DESCRIPTOR.services_by_name["Health"])
        stubs = {service: rpc.Stub(channel, service, f"EVOKE at {address}", key, {}) for service in services}
        self._stubs = {method.name: stub for service, stub in stubs.items() for method in service.methods}

    def session(self, name: str | None) -> pb.SessionName:
        return pb.SessionName(tenant=self.tenant, name=name)

    def call(self, method: str, request: Any, timeout_seconds: float | None = _CALL_SECONDS) -> Any:
        return self._stubs[method].call(method, request, timeout_seconds)

    def stream(self, method: str, request: Any) -> Iterator[Any]:
        return self._stubs[method].stream(method, request, None)

    def pages(self, method: str, request: Any) -> Iterator[Any]:
        while True:
            yield (page := self.call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def shared_flags(
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help=f"For gRPC. [default: 127.0.0.1:{GRPC_PORT}]")
    ] = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="Use the service that owns this folder.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="It is safer to set EVOKE_API_KEY.")] = None,
    tls_ca: Annotated[Path | None, Option(metavar="FILE", help="Use TLS, and trust these certificates.")] = None,
    tenant: Annotated[str | None, Option(metavar="NAME", help="The tenant to act for. [default: your own]")] = None,
    as_json: options.Json = False,
) -> None:
    """Declares the connection flags. They are accepted both before and after the subcommand."""


def command(app: Typer, name: str | None = None) -> Callable[[Callable[..., None]], None]:
    """Registers a subcommand with the shared flags. Its first parameter receives the connected Remote."""
    shared = inspect.signature(shared_flags).parameters

    def register(function: Callable[..., None]) -> None:
        @functools.wraps(function)
        def run(context: Context, **given: Any) -> None:
            before = context.parent.params if context.parent else {}
            with _connected(**{flag: given.pop(flag) or before[flag] for flag in shared}) as remote:
                function(remote, **given)

        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
        own = list(inspect.signature(function).parameters.values())[1:]
        app.command(name)(options.set_parameters(run, [context, *own, *shared.values()]))

    return register


def as_json(message: Message) -> dict[str, Any]:
    """Converts a message to a dict. Unlike protobuf's MessageToDict, it keeps every field and 64-bit numbers."""
    return {name: read(message) for name, read in _readers(message.DESCRIPTOR)}


@functools.cache
def _readers(kind: Any) -> list[tuple[str, Callable[[Message], Any]]]:
    return [(field.name, _reader(field)) for field in kind.fields]


def _reader(field: Any) -> Callable[[Message], Any]:
    get, convert = operator.attrgetter(field.name), as_json if field.message_type else lambda value: value
    if field.message_type and field.message_type.GetOptions().map_entry:
        return lambda message: {key: entries[key] for key in sorted(entries)} if (entries := get(message)) else {}
    if field.is_repeated:
        return lambda message: list(map(convert, get(message)[:]))
    if field.has_presence:
        return lambda message: convert(get(message)) if message.HasField(field.name) else None
    return get


@contextlib.contextmanager
def _connected(as_json: bool, **flags: Any) -> Iterator[Remote]:
    settings = load_settings(**flags)
    key, ca_file = settings.api_key or "", settings.tls_ca
    if not all("!" <= character <= "~" for character in key):
        raise InputError("an API key has only ASCII characters, and no spaces")
    if owner := _owner(settings, flags["address"], flags["data_dir"]):
        address, key, ca_file = owner.inspection_address, owner.secret, None
    else:
        address = _address(settings)
    if ca_file:
        credentials = grpc.ssl_channel_credentials(read_text(Path(ca_file)).encode())
        channel = grpc.secure_channel(address, credentials, rpc.OPTIONS)
    else:
        channel = grpc.insecure_channel(address, rpc.OPTIONS)
    with channel:
        remote = Remote(channel, address, key, settings.tenant or "", as_json)
        try:
            remote.call("Check", health_pb2.HealthCheckRequest(), _CONNECT_SECONDS)
        except UnavailableError:
            hint = "check --tls-ca" if ca_file else "give --address, --data-dir or, for TLS, --tls-ca"
            raise UnavailableError(f"no EVOKE answers at {address}: start `evoke serve`, or {hint}") from None
        yield remote


def _owner(settings: Settings, address: str | None, data_dir: Path | None) -> instance.Instance | None:
    """Finds the service that owns the data folder. Without flags, a service on the default port is preferred."""
    if address or (settings.address and not data_dir):
        return None
    owner = instance.find(settings.data_folder())
    if data_dir and not owner:
        raise UnavailableError(f"no EVOKE is running on {settings.data_folder()}: start `evoke serve` on it")
    if owner and not settings.data_dir:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", GRPC_PORT), _CONNECT_SECONDS / 3):
            return None
    return owner


def _address(settings: Settings) -> str:
    """The gRPC address. A `ray://` or `http://` address means the default gRPC port on the same host."""
    scheme, _, given = (settings.address or "127.0.0.1").rpartition("://")
    host, port = split_address(given.partition("/")[0] if scheme else given, GRPC_PORT)
    return join_address(host, GRPC_PORT if scheme else port)
