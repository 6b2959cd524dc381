"""A real service, and another engine that runs beside it in an environment of its own."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

import evoke_dist

ROOT = Path(__file__).parents[1]


@dataclass
class Service:
    client: evoke_dist.Client
    url: str
    store: psutil.Process

    @property
    def warm_bytes(self):
        return self.client.info().stores[0].warm.used_bytes

    def damage(self, start, end):
        """Overwrites a range of the warm tier, which fills from its start."""
        files = Path(f"/proc/{self.store.pid}/fd").iterdir()
        with next(path for path in files if "evoke-warm" in os.readlink(path)).open("r+b") as arena:
            arena.seek(start)
            arena.write(b"?" * (end - start))

    @contextlib.contextmanager
    def frozen(self):
        self.store.suspend()
        try:
            yield
        finally:
            self.store.resume()


@contextlib.contextmanager
def service(model, embedder, data_dir, **settings):
    with evoke_dist.connect(model=model, embedder=embedder, data_dir=data_dir, **settings) as client:
        url = client.serve(port=0).url
        children = psutil.Process().children(recursive=True)
        (store,) = [child for child in children if child.name().startswith("ray::StoreActor")]
        yield Service(client, url, store)


@contextlib.contextmanager
def engine(name, script, **variables):
    """Yields a function that sends the script a line of JSON, and returns its next line that begins with `>`."""
    programs = ROOT / f".venv-{name}/bin"
    command = [programs / "python", "-P", ROOT / "tests" / name / script]
    variables |= {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "", "PATH": f"{programs}:{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:

        def ask(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(">"):
                    return json.loads(line[1:])
                print(line, end="")
            pytest.fail(f"{name} ended")

        yield ask
        process.communicate()
        assert process.returncode == 0
