"""Mutual TLS between stores and their clients. It is on where Ray's own is, and uses the certificates that Ray uses."""

import os
from pathlib import Path

import grpc

from evoke_client.errors import StoreError
from evoke_dist.transport import rpc


def is_on() -> bool:
    return os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")


def channel(address: str) -> grpc.Channel:
    if not is_on():
        return grpc.insecure_channel(address, rpc.OPTIONS)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*_files()), rpc.OPTIONS)


def listen(server: grpc.Server, host: str, port: int) -> int:
    """Returns the port, which is a free one if 0 was given."""
    try:
        if not is_on():
            return server.add_insecure_port(f"{host}:{port}")
        authority, key, certificate = _files()
        credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
        return server.add_secure_port(f"{host}:{port}", credentials)
    except RuntimeError:
        hint = ", or its TLS key and certificate do not match" if is_on() else ""
        raise StoreError(f"the store cannot listen on {host}:{port}: the port is in use{hint}") from None


def _files() -> tuple[bytes, bytes, bytes]:
    def read(variable: str) -> bytes:
        try:
            return Path(os.environ[variable]).read_bytes()
        except (KeyError, OSError):
            raise StoreError(f"RAY_USE_TLS is set, but {variable} does not name a readable file") from None

    return read("RAY_TLS_CA_CERT"), read("RAY_TLS_SERVER_KEY"), read("RAY_TLS_SERVER_CERT")
