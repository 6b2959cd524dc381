import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from evoke_client.errors import BusyError, InputError, NotFoundError, TooLargeError
from evoke_dist import sandbox
from tests import sandboxed

BOUNDS = sandbox.Bounds(memory_bytes=200 << 20, cpu_seconds=60)


def submit(function, *arguments, bounds=BOUNDS, caller=None):
    return sandbox.submit(function, *arguments, what="reading a.pdf", bounds=bounds, caller=caller)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def started(pid_file):
    wait_for(lambda: pid_file.exists() and pid_file.read_text())
    return int(pid_file.read_text())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_plain_data_travels_both_ways_and_the_worker_is_used_again():
    values = (os.urandom(5 << 20), "é\ud800", None, {1: (2.5, True)})
    assert submit(sandboxed.echo, *values).result() == values
    first = submit(sandboxed.about).result()
    assert first["pid"] == submit(sandboxed.about).result()["pid"] != os.getpid()
    assert not {"torch", "ray"} & set(first["modules"])


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (sandboxed.refuse, [], NotFoundError, "^there is no page 4$"),
        (sandboxed.divide, [0], InputError, "reading a.pdf failed: ZeroDivisionError"),
        (sandboxed.crash, [], InputError, r"reading a.pdf crashed \(Segmentation fault"),
        (sandboxed.allocate, [1 << 20], TooLargeError, "needs more memory than the limit of 200"),
        (sandboxed.allocate, [8 << 30], TooLargeError, "needs more memory than the limit of 200"),
    ],
)
def test_a_failure_is_named_and_the_next_task_runs(function, arguments, error, message):
    with pytest.raises(error, match=message):
        submit(function, *arguments).result()
    assert submit(sandboxed.divide, 4).result() == 0.25


def test_a_task_ends_at_its_limit_of_time(tmp_path):
    with pytest.raises(TooLargeError, match=r"takes longer than the limit of 0\.2 s"):
        submit(sandboxed.hang, str(tmp_path / "pid"), bounds=sandbox.Bounds(200 << 20, 0.2)).result()


def test_a_task_that_gets_no_cpu_time_ends_at_a_deadline(monkeypatch):
    monkeypatch.setattr(sandbox, "_START_SECONDS", 0)
    with pytest.raises(BusyError, match="too busy"):
        submit(time.sleep, 100, bounds=sandbox.Bounds(200 << 20, 0.05)).result()


def test_cancelling_from_asyncio_ends_the_worker(tmp_path):
    async def cancel():
        future = asyncio.wrap_future(submit(sandboxed.hang, str(tmp_path / "pid")))
        worker = await asyncio.to_thread(started, tmp_path / "pid")
        future.cancel()
        await asyncio.sleep(0)
        return worker

    worker = asyncio.run(cancel())
    wait_for(lambda: has_ended(worker))


def test_slow_tasks_hold_up_neither_a_quick_one_nor_another_callers(tmp_path):
    endless = [submit(sandboxed.hang, str(tmp_path / str(n)), caller="flood") for n in range(sandbox.SLOW_TASKS + 1)]
    try:
        niceness = submit(sandboxed.spin, 0, caller="flood").result(60)
        assert submit(sandboxed.spin, 0.7, caller="other").result(60) > niceness > os.nice(0)
        workers = [started(tmp_path / str(n)) for n in range(len(endless))]
        wait_for(lambda: sum(not has_ended(worker) for worker in workers) == sandbox.SLOW_TASKS_PER_CALLER)
        waiting = submit(sandboxed.spin, 0.7, caller="flood")
        wait_for(lambda: sum(task.is_slow for task in sandbox._pool._waiting) == 4)
    finally:
        assert all([future.cancel() for future in endless])  # noqa: C419
    assert waiting.result(60) > niceness


def test_a_script_runs_once_imports_nothing_nearby_and_leaves_no_worker(tmp_path):
    for name in ("msgpack", "socket", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    script = tmp_path / "scripts" / "unguarded.py"
    script.parent.mkdir()
    script.write_text(
        f"import os, sys\nsys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        "from evoke_dist import sandbox\nfrom tests import sandboxed\n"
        "print('once', flush=True)\nos.environ['PYTHONPATH'] = ':.'\nsys.path.insert(0, os.getcwd())\n"
        "sandbox.run(sandboxed.hang, os.path.abspath('pid'), what='it', bounds=sandbox.Bounds(200 << 20, 60))\n"
    )
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        try:
            worker = started(tmp_path / "pid")
        finally:
            parent.kill()
        assert parent.stdout.read() == b"once\n"
    wait_for(lambda: has_ended(worker))
    assert not (tmp_path / "imported").exists()
