"""Runs llama.cpp's server, from the folder that `make peers` builds."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from evoke_client.errors import EvokeError
from evoke_dist.model import hub
from evoke_dist.telemetry.machine import usable_cores

Json = dict[str, Any]
GREEDY = {"temperature": 0, "top_k": 1}

_START_SECONDS = 300


class Server:
    def __init__(self, port: int) -> None:
        self._url, self._opener = (
            f"http://127.0.0.1:{port}",
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )

    def call(self, path: str, body: Json | None = None) -> Json:
        with self._open(path, body) as response:
            return dict(json.load(response))

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self._open(path, body | {"stream": True}) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def _open(self, path: str, body: Json | None) -> IO[bytes]:
        data, headers = None if body is None else json.dumps(body).encode(), {"Content-Type": "application/json"}
        response: IO[bytes] = self._opener.open(urllib.request.Request(self._url + path, data, headers))
        return response


class LlamaCpp:
    """With EVOKE_CPU_KERNELS=avx2, llama.cpp gets its AVX2 kernels too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._program = self._folder / "native/bin/llama-server"
        if not self._program.exists():
            raise EvokeError(f"{self._program} does not exist: build it with `make peers`")

    @contextlib.contextmanager
    def converted(self, model: str, weights: str) -> Iterator[Path]:
        """Yields a temporary GGUF file. `weights` is a type of llama.cpp's, such as bf16 or q8_0."""
        with tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder:
            script, file = self._folder / "source/convert_hf_to_gguf.py", Path(folder, "model.gguf")
            command = [sys.executable, script, hub.fetch(model), "--outtype", weights, "--outfile", file]
            variables = os.environ | {"PYTHONPATH": str(self._folder / "converter")}
            done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True)
            if done.returncode:
                raise EvokeError(f"llama.cpp cannot convert {model}: {done.stderr.strip().splitlines()[-1]}")
            yield file

    @contextlib.contextmanager
    def serving(self, file: Path, slots: int, slot_tokens: int, *flags: object) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self._program, "--model", file, "--offline", "--host", "127.0.0.1", "--port", port]
        command += ["--threads", usable_cores(), "--parallel", slots, "--ctx-size", slots * slot_tokens, *flags]
        is_avx2 = os.environ.get("EVOKE_CPU_KERNELS") == "avx2"
        variables = os.environ | ({"LD_LIBRARY_PATH": str(self._folder / "avx2/bin")} if is_avx2 else {})
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log) as process,
        ):
            try:
                if not _comes_up(server := Server(port), process):
                    log.seek(0)
                    raise EvokeError(f"llama.cpp's server did not start: {log.read()[-500:]}")
                yield server
            finally:
                process.kill()


def _comes_up(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return bool(server.call("/health"))
        time.sleep(0.1)
    return False
