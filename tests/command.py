"""The `evoke` command, run as users run it."""

import contextlib
import subprocess
import sys

EVOKE = [sys.executable, "-m", "evoke_dist"]


def evoke(*arguments, typed=None, status=None):
    done = subprocess.run([*EVOKE, *map(str, arguments)], input=typed, capture_output=True, text=True, timeout=280)
    assert status in (None, done.returncode), done.stderr
    return done


@contextlib.contextmanager
def serving(*arguments, **options):
    """Gives the process, with its `url` and `grpc_address`."""
    command = [*EVOKE, "serve", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.url, process.grpc_address = (process.stdout.readline().split()[-1] for _ in range(2))
            yield process
        finally:
            process.terminate()
        assert process.wait(60) == 0
