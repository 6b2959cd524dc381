"""The gRPC server for the Inspection and Admin services, with API keys, reflection and health checks."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evoke_client.errors import InputError
from evoke_dist.config import join_address
from evoke_dist.serving.access import Access
from evoke_dist.serving.inspection.admin import Admin
from evoke_dist.serving.inspection.catalog import Catalog
from evoke_dist.serving.inspection.cluster import Cluster
from evoke_dist.serving.inspection.events import Events
from evoke_dist.serving.inspection.methods import Inspection, Methods
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import rpc

_MAX_CALLS = 64  # further concurrent calls are rejected
_MAX_REQUEST_BYTES = 4 << 20
_SERVICES = {pb.DESCRIPTOR.services_by_name[kind.__name__]: kind for kind in (Inspection, Admin)}


class InspectionServer:
    def __init__(
        self, cluster: Cluster, catalog: Catalog, events: Events, access: Access, host: str, port: int
    ) -> None:
        access.check_host(host)

        def authenticate(method: str, authorization: str) -> None:
            if method != f"/{health.SERVICE_NAME}/Check":  # health probes have no API key
                access.caller(authorization)

        def implement(kind: type[Methods], name: str) -> rpc.Handler:
            def handle(request: Any, context: grpc.ServicerContext) -> Any:
                caller = access.caller(rpc.authorization(context.invocation_metadata()))
                return getattr(kind(cluster, catalog, events, caller, context.is_active), name)(request)

            return handle

        handlers = [rpc.handlers(each, functools.partial(implement, kind), {}) for each, kind in _SERVICES.items()]
        options = dict(rpc.OPTIONS) | {"grpc.max_receive_message_length": _MAX_REQUEST_BYTES}
        threads = ThreadPoolExecutor(_MAX_CALLS, "evoke-inspect")
        self._server = grpc.server(
            threads, handlers, [rpc.AuthInterceptor(authenticate)], list(options.items()), _MAX_CALLS
        )
        self._health, self._names = health.HealthServicer(), [service.full_name for service in _SERVICES]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        address = join_address(host, port)
        try:
            if access.certificate:
                credentials = grpc.ssl_server_credentials([(access.private_key, access.certificate)])
                self.address = join_address(host, self._server.add_secure_port(address, credentials))
            else:
                self.address = join_address(host, self._server.add_insecure_port(address))
        except RuntimeError:
            raise InputError(f"cannot listen for gRPC on {address}: it is in use, or not this host's") from None
        self._ready: bool | None = None
        self._server.start()

    def set_ready(self, ready: bool) -> None:
        if ready != self._ready:
            self._ready, states = ready, health_pb2.HealthCheckResponse
            for name in ("", *self._names):
                self._health.set(name, states.SERVING if ready else states.NOT_SERVING)

    def close(self) -> None:
        self._server.stop(None)
