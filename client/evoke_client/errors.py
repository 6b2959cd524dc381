"""The exceptions that a caller can cause or must handle. Each message is one line that names the cause."""


class EvokeError(Exception):
    """The base class of all EVOKE errors."""


class InputError(EvokeError, ValueError):
    """A text, file, argument or setting is not valid."""


class TooLargeError(InputError):
    """A request, a text or a session would exceed a limit."""


class SessionLengthError(TooLargeError):
    """The session would have more tokens than the limit."""


class NotFoundError(InputError):
    """There is no such session, source, block or node."""


class AccessError(EvokeError):
    """The API key is missing or unknown."""


class ForbiddenError(AccessError):
    """The API key is valid, but is not allowed to do this."""


class BusyError(EvokeError):
    """The queue is full. Nothing was done, and the request may be sent again later."""


class ModelError(EvokeError):
    """The model cannot be found, cannot be run exactly, or does not fit in memory."""


class BudgetError(InputError):
    """The budget is too small for what must stay hot, or larger than the model or the hot tier allows."""


class ContextLengthError(BudgetError):
    """The prompt is too long, and nothing in it may be evicted. A shorter one would be taken."""


class StoreError(EvokeError):
    """A store rejected the request, or its data cannot be used."""


class StoreFullError(StoreError):
    """The space reserved for session logs is used up."""


class QuotaError(StoreFullError):
    """The tenant's quota of stored bytes is used up."""


class DiskError(StoreError):
    """A store's disk is full or failing."""


class DamagedError(StoreError):
    """A stored session log is corrupt."""


class FolderInUseError(StoreError):
    """Another store owns the data folder."""


class FencedError(StoreError):
    """Another engine has taken over the session, so this one may no longer write its log."""


class UnavailableError(EvokeError):
    """A part of the service did not answer within its deadline."""


class RerouteError(UnavailableError):
    """A client's cached route is out of date. Nothing was done, and the client asks the router."""


class EngineDiedError(UnavailableError):
    """An engine's process ended during a request, which the client tries again."""


class CrashError(EvokeError):
    """Engines crash when they run the request. Sending it again would crash more of them."""


class OtherConversationError(EvokeError):
    """A history may not continue the session that was guessed for it. Nothing was done, and the server starts one."""


class CancelledError(EvokeError):
    """The caller cancelled the request. The session is unchanged."""
