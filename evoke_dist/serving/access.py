"""Authentication, tenants and TLS for the HTTP and gRPC servers. docs/security.md describes the keys file."""

import hashlib
import ipaddress
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evoke_client.api.requests import DEFAULT_TENANT, check_tenant
from evoke_client.errors import AccessError, ForbiddenError, InputError
from evoke_dist.config import Settings, check_names, parse_bytes, read_toml

_MIN_KEY_LENGTH = 16


@dataclass(frozen=True)
class Caller:
    tenant: str = DEFAULT_TENANT
    admin: bool = False

    def require_admin(self) -> None:
        if not self.admin:
            raise ForbiddenError("this needs an admin's key")

    def acting_for(self, tenant: str) -> str:
        """Returns the requested tenant, or the caller's own if none is given. Only an admin may act for another."""
        if tenant and tenant != self.tenant:
            self.require_admin()
            check_tenant(tenant)
        return tenant or self.tenant

    def sees(self, tenant: str) -> bool:
        return self.admin or tenant == self.tenant


@dataclass
class Access:
    """API keys, quotas and TLS files. Without keys every caller is an admin, so servers may listen only on loopback.

    Only `callers` changes while a service runs. It is replaced whole, and never by an empty mapping.
    """

    callers: Mapping[bytes, Caller] = field(default_factory=dict)  # by the SHA-256 of the API key
    quotas_bytes: Mapping[str, int] = field(default_factory=dict)  # by tenant
    certificate: bytes = b""  # PEM, like the private key
    private_key: bytes = field(default=b"", repr=False)
    tenants: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.tenants = {DEFAULT_TENANT, *(caller.tenant for caller in self.callers.values())}

    @staticmethod
    def for_admin(key: str) -> "Access":
        return Access({_digest(key): Caller(admin=True)})

    def caller(self, authorization: str) -> Caller:
        """Authenticates the value of an Authorization header."""
        if not self.callers:
            return Caller(admin=True)
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise AccessError("this server needs an API key, as `Authorization: Bearer KEY`")
        if (caller := self.callers.get(_digest(key.strip()))) is None:
            raise AccessError("the API key is not known")
        return caller

    def check_host(self, host: str) -> None:
        if not self.callers and not is_loopback(host):
            raise InputError(f"will not listen on {host!r} without authentication: give --keys-file, or use 127.0.0.1")


class KeysFile:
    """Keeps a running service's keys equal to its keys file."""

    def __init__(self, access: Access, path: Path) -> None:
        self._access = access
        self._path = path
        self.error: str | None = None  # why the file is not wholly in force

    def reload(self) -> None:
        """A file that cannot be used leaves the keys as they are."""
        access = self._access
        try:
            callers, quotas_bytes = _read_keys(self._path)
        except InputError as error:
            self.error = f"the keys are unchanged: {error}"
            return
        known = {digest: caller for digest, caller in callers.items() if caller.tenant in access.tenants}
        is_whole = known == callers and quotas_bytes == access.quotas_bytes
        self.error = None if is_whole else f"{self._path} has new tenants or quotas, which need a restart"
        access.callers = known or {b"": Caller()}  # no key has that digest, and an empty mapping would admit everyone


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(each[4][0]).is_loopback for each in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def load_access(settings: Settings) -> Access:
    """Reads the keys file and the TLS files. It runs on the machine of the command that starts the service."""
    callers, quotas = _read_keys(settings.keys_file.expanduser()) if settings.keys_file else ({}, {})
    if not settings.tls_cert or not settings.tls_key:
        if settings.tls_cert or settings.tls_key:
            raise InputError("TLS needs both tls_cert and tls_key")
        return Access(callers, quotas)
    certificate, key = settings.tls_cert.expanduser(), settings.tls_key.expanduser()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        reason = "they are not a PEM certificate and its unencrypted key" if type(error) is ssl.SSLError else None
        raise InputError(f"cannot use {certificate} and {key} for TLS: {reason or error.strerror}") from None
    return Access(callers, quotas, certificate.read_bytes(), key.read_bytes())


def _read_keys(path: Path) -> tuple[dict[bytes, Caller], dict[str, int]]:
    content, callers, quotas = read_toml(path), dict[bytes, Caller](), dict[str, int]()
    check_names(content, ("admin_keys", "tenants"), f" in {path}")

    def add_keys(keys: Any, caller: Caller, place: str) -> None:
        for key in keys if isinstance(keys, list) else [keys]:
            if not (isinstance(key, str) and len(key) >= _MIN_KEY_LENGTH and all("!" <= each <= "~" for each in key)):
                raise InputError(f"{path}: {place} need at least {_MIN_KEY_LENGTH} ASCII characters each, no spaces")
            if callers.setdefault(_digest(key), caller) != caller:
                raise InputError(f"{path}: one of {place} is also given to another tenant or to an admin")

    add_keys(content.get("admin_keys", []), Caller(admin=True), "admin_keys")
    tenants = content.get("tenants", {})
    if not isinstance(tenants, dict) or not all(isinstance(table, dict) for table in tenants.values()):
        raise InputError(f"{path}: each tenant must be a table, such as [tenants.NAME]")
    for name, table in tenants.items():
        check_tenant(name)
        check_names(table, ("keys", "quota"), f" of tenant {name!r} in {path}")
        add_keys(table.get("keys", []), Caller(name), f"the keys of {name!r}")
        if "quota" in table:
            try:
                quotas[name] = parse_bytes(str(table["quota"]))
            except ValueError as error:
                raise InputError(f"{path}: bad value {table['quota']!r} for the quota of {name!r}: {error}") from None
    if not callers:
        raise InputError(f"{path} has no keys")
    return callers, quotas


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
