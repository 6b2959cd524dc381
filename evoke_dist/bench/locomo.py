"""Reads LoCoMo conversations (Maharana et al., 2024), which users download themselves."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from evoke_dist.errors import InputError
from evoke_dist.files import read_text


@dataclass(frozen=True)
class Conversation:
    name: str
    utterances: list[str]  # each begins with its speaker's name


def read_conversations(path: Path) -> list[Conversation]:
    """A file with one conversation or a list of them, or a folder of such files."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} has no .json files")
    found = []
    for file in files:
        text = read_text(file)
        try:
            content = json.loads(text)
            for sample in content if isinstance(content, list) else [content]:
                days = sample["conversation"]
                numbered = (days.get(f"session_{number}") for number in itertools.count(1))
                said = [
                    f"{turn['speaker']}: {turn['text']}" for day in itertools.takewhile(bool, numbered) for turn in day
                ]
                if not said:
                    raise KeyError("session_1")
                found.append(Conversation(str(sample.get("sample_id", file.stem)), said))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not in LoCoMo's format ({type(error).__name__}: {error})") from None
    return found
