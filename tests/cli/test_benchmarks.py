import inspect
import json
import pkgutil

import pytest
from typer.testing import CliRunner

from evoke_dist.bench.report import Report
from evoke_dist.cli import benchmarks

NAMES = [command.callback.__name__ for command in benchmarks.app.registered_commands if command.name != "all"]


@pytest.mark.parametrize("name", NAMES)
def test_each_command_passes_arguments_that_its_benchmark_takes(name, monkeypatch):
    resolve = pkgutil.resolve_name

    def checked(target):
        signature = inspect.signature(resolve(target))
        return lambda *arguments: Report(str(signature.bind(*arguments)))

    monkeypatch.setattr(pkgutil, "resolve_name", checked)
    path = ["data.json"] if name in ("agents", "context", "locomo", "prefetch", "qa", "trace") else []
    result = CliRunner().invoke(benchmarks.app, [name, "--json", *path])
    assert result.exit_code == 0, result.exception
    assert "title" in json.loads(result.stdout)
