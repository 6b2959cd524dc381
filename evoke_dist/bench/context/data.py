"""Reads the sets, which users download themselves. docs/reference.md describes their formats."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evoke_client.errors import InputError
from evoke_dist.api.history import ChatMessage
from evoke_dist.serving.history import tool_call


@dataclass(frozen=True)
class Run:
    messages: list[ChatMessage]
    needs: dict[int, list[str]]  # by the index of an agent's call: the ids that it copied from its history


@dataclass(frozen=True)
class AgentRuns:
    runs: list[Run]


@dataclass(frozen=True)
class Conversation:
    messages: list[ChatMessage]  # the last is the question
    answer: str
    sources: list[str]  # the names of the documents that answer it


@dataclass(frozen=True)
class FollowUps:
    documents: dict[str, str]
    conversations: list[Conversation]


@dataclass(frozen=True)
class CodeQuestions:
    package: str
    evidence: dict[str, list[str]]  # for each question, the first lines of the definitions that its answer needs


HistorySet = AgentRuns | FollowUps | CodeQuestions


def read_sets(path: Path) -> dict[str, HistorySet]:
    """Reads one file, or a folder of them."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} has no .json files")
    return {file.stem: _read_set(file) for file in files}


def _read_set(file: Path) -> HistorySet:
    try:
        content = json.loads(file.read_bytes())
        if isinstance(content, list):
            return AgentRuns([_run(run) for run in content])
        if "package" in content:
            return CodeQuestions(
                content["package"], {each["question"]: each["evidence"] for each in content["questions"]}
            )
        conversations = [
            Conversation(list(map(_message, each["messages"])), each["answer"], each["sources"])
            for each in content["conversations"]
        ]
        return FollowUps({each["name"]: each["text"] for each in content["documents"]}, conversations)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        kinds = "agent runs, follow-ups or questions about code"
        raise InputError(f"{file} is not a set of {kinds} ({type(error).__name__}: {error})") from None


def _run(fields: dict[str, Any]) -> Run:
    return Run(list(map(_message, fields["messages"])), {step["at"]: step["needs"] for step in fields["steps"]})


def _message(fields: dict[str, Any]) -> ChatMessage:
    """From the form that OpenAI's API has."""
    functions = ((call["id"], call["function"]) for call in fields.get("tool_calls") or ())
    calls = tuple(tool_call(id, function["name"], function["arguments"]) for id, function in functions)
    return ChatMessage(fields["role"], fields.get("content") or "", calls=calls, call_id=fields.get("tool_call_id"))
