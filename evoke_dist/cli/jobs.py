"""`evoke submit` and `evoke jobs`."""

import dataclasses
import functools
import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from evoke_client import Client, Job
from evoke_client.api.jobs import JobStatus
from evoke_client.api.results import Progress
from evoke_client.errors import InputError
from evoke_dist.cli import display, options, tables
from evoke_dist.cli.connecting import connected
from evoke_dist.cli.conversation import note_if_new
from evoke_dist.documents.files import local_reader
from evoke_dist.jobs.file import job_lines, parse_job

_POLL_SECONDS = 0.3


@options.with_flags("address", *options.MODEL_FLAGS, *options.STORAGE_FLAGS, "budget", "policy", "codec")
def submit(
    file: Annotated[
        Path, typer.Argument(metavar="JOBS.jsonl", help="One job per line, or a JSON array; - is standard input.")
    ],
    detach: Annotated[bool, typer.Option("--detach", help="Print the jobs' ids, and do not wait.")] = False,
    encoding: options.Encoding = None,
    gitignore: options.Gitignore = True,
    follow_links: options.FollowLinks = False,
    _: Annotated[bool, typer.Option("--json", hidden=True)] = False,
    **settings: Any,
) -> None:
    """Run jobs, each with documents and questions, and print their answers as JSON Lines."""
    note_once = functools.cache(display.note)  # jobs that share a folder share its notes
    reader = local_reader(note_once, encoding, gitignore, follow_links)
    lines, jobs, failed = list(job_lines(file, reader)), dict[Job, int](), False
    with connected(**settings) as client:
        if detach and client.address is None:
            raise InputError("--detach needs --address: an embedded service ends with this command")
        sessions = functools.cache(client.sessions)
        try:
            for number, line in lines:
                try:
                    fields = parse_job(line, file.parent, reader)
                    if (session := fields.get("session")) and session not in sessions():
                        note_if_new(session, sessions())
                        sessions().append(session)
                    jobs[job := client.submit(**fields)] = number
                except InputError as error:
                    failed = True
                    _report_failure(file, {"line": number, "error": str(error)})
                    continue
                if detach:
                    _print_json({"line": number, "job": job.id})
            failed |= not detach and not _follow(client, file, jobs)
        except KeyboardInterrupt:
            if client.address is None:
                for job in reversed(jobs):
                    job.cancel()
            else:
                display.note(f"The submitted jobs keep running: see `evoke jobs --address {client.address}`.")
            raise
    raise typer.Exit(failed)


@options.with_flags("address", "model", *options.STORAGE_FLAGS)
def jobs(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[JOB]...", help="Job ids or names.")] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop these jobs; their answers so far are kept.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete these jobs and their answers.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="First wait for the jobs to end.")] = False,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """List all jobs, or print the answers of the given jobs as JSON Lines."""
    if (cancel or delete) and not ids:
        raise InputError("name the jobs to cancel or delete")
    with connected(**settings) as client:
        listed = client.jobs()
        for id in set(ids or ()) - {label for status in listed for label in (status.id, status.name)}:
            raise InputError(f"there is no job {id!r}")
        chosen = [client.job(status.id) for status in listed if not ids or {status.id, status.name} & set(ids)]
        for job in chosen:
            if cancel or delete:
                job.delete() if delete else job.cancel()
            elif wait:
                job.wait()
        if not ids:
            return _print_statuses(client.jobs(), as_json)
        for job in () if cancel or delete else chosen:
            status = job.status()
            for result in job.results():
                _print_json({"job": status.id, "name": status.name, **result})
            if status.state != "done":
                display.note(f"job {status.id} is {status.state}{f': {status.error}' if status.error else ''}")


def _follow(client: Client, file: Path, jobs: dict[Job, int]) -> bool:
    """Prints each job's answers when it ends, in submission order. Returns whether every job succeeded."""
    waiting, all_done = dict(jobs), True
    while waiting:
        with display.progress_bar() as show:
            while True:
                statuses = client.jobs([job.id for job in waiting])
                if statuses[0].ended:
                    break
                done = len(jobs) - len(waiting) + sum(status.share_done for status in statuses)
                show(Progress(f"Running {len(jobs)} jobs", int(100 * done), 100 * len(jobs)))
                time.sleep(_POLL_SECONDS)
        for job, status in zip(list(waiting), statuses, strict=True):
            if not status.ended:
                break
            label = {"line": waiting.pop(job), "job": status.id, "name": status.name}
            for result in job.results():
                _print_json(label | result)
            if status.state != "done":
                all_done = False
                _report_failure(file, label | {"error": status.error or status.state})
    return all_done


def _print_statuses(statuses: list[JobStatus], as_json: bool) -> None:
    if as_json:
        for status in statuses:
            _print_json(dataclasses.asdict(status))
        return
    rows = []
    for it in statuses:
        state = f"running, {it.share_done:.0%}" if it.state == "running" else it.state
        submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(it.submitted))
        documents, answers = f"{it.documents_read}/{it.documents}", f"{it.answers}/{it.questions}"
        rows.append((it.id, it.name or "", state, submitted, documents, answers, it.error or ""))
    print(tables.table(["job", "name", "state", "submitted", "documents", "answers", "error"], rows))


def _report_failure(file: Path, failure: dict[str, Any]) -> None:
    print(display.strip_controls(f"evoke: {file}, line {failure['line']}: {failure['error']}"), file=sys.stderr)
    _print_json(failure)


def _print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)
