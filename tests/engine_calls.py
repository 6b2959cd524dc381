"""The other end of `other_engines.engine`. It runs in that engine's environment."""

import importlib.util
import json
import sys

from evoke_client.errors import InputError


def answer_calls(server_class):
    """Each line of input starts a server, or calls the last one. A refusal to start is answered with its message."""
    assert importlib.util.find_spec("ray") is None
    for line in sys.stdin:
        arguments = json.loads(line)
        call = arguments.pop("call")
        answer = None
        if call == "start":
            try:
                server = server_class(**arguments)
            except InputError as error:
                answer = str(error)
        else:
            answer = getattr(server, call)(**arguments)
        print(f"\n>{json.dumps(answer)}", flush=True)
