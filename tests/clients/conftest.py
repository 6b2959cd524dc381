import os
import subprocess
from pathlib import Path

import pytest

from tests.clients.task import MODEL, Weather

EVOKE = Path(__file__).parents[2] / ".venv/bin/evoke"

# Some of the libraries read these when they are imported, which is before any fixture runs.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    DO_NOT_TRACK="1",
)


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    if running := os.environ.get("CLIENT_TESTS_URL"):
        yield running.rstrip("/")
        return
    command = [EVOKE, "serve", "--port", "0", "--grpc-port", "0", "--model", MODEL, "--dtype", "float32"]
    command += ["--data-dir", tmp_path_factory.mktemp("data")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            words = process.stdout.readline().split()
            assert words, "the server ended before it gave its address"
            yield words[-1]
        finally:
            process.terminate()


@pytest.fixture
def weather():
    return Weather()
