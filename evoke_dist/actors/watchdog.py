"""Ends an actor's process when one of its threads is stuck in UCX, so that Ray starts it again.

Nothing can interrupt native code, and the actor would otherwise look healthy while its transfers wait for ever.
"""

import logging
import os
import threading

from evoke_dist.transport.ucx_connection import longest_call_seconds

_STUCK_SECONDS = 30.0
_REPORT_SECONDS = 1.0  # for the router to receive the event
_log = logging.getLogger(__name__)


def restart_if_stuck() -> None:
    if (seconds := longest_call_seconds()) > _STUCK_SECONDS:
        _log.error("a call into UCX has not returned for %.0f s, so this process restarts", seconds)
        threading.Timer(_REPORT_SECONDS, os._exit, [1]).start()
