"""Many long sessions take turns in KV memory that holds two of them, here and in llama.cpp's server."""

import functools
import queue
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.peers.llama_cpp import GREEDY, Json, LlamaCpp, Server
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, spread, token_counter
from evoke_dist.config import Settings
from evoke_dist.model import hub
from evoke_dist.model.paths import read_architecture

Ask = Callable[[int, str], Iterator[str]]  # streams the reply of the session with this number

_HOT_SESSIONS, _BUDGET, _TURNS, _REPLY_TOKENS, _SPARE_TOKENS = 2, 1024, 3, 32, 512
_CHAT = "/v1/chat/completions"


def run(folder: Path, model: str, sessions: int, tokens: int, show: ShowProgress) -> Report:
    peer, shape = LlamaCpp(folder), read_architecture(model, hub.read_config(model))
    facts, count_tokens = [corpus.facts(seed, _TURNS) for seed in range(sessions)], token_counter(model)
    texts = [_own_text(seed, tokens, count_tokens, planted) for seed, planted in enumerate(facts)]
    hot_bytes = _HOT_SESSIONS * (tokens + _SPARE_TOKENS) * shape.kv_bytes_per_token(shape.stored_dtype)
    rates, drafts = list[float](), Settings().draft_tokens
    # A prompt cache with no limit in bytes keeps only as many tokens as the slots hold, so it is given a roomy limit.
    flags = ("--cache-ram", (sessions * hot_bytes >> 20) + 1, "--flash-attn", "off")
    with (
        fresh_service(model, hot_bytes=hot_bytes, warm_bytes=sessions * hot_bytes, draft_tokens=drafts) as client,
        peer.converted(model, "bf16") as file,
        tempfile.TemporaryDirectory(prefix="evoke-bench-") as saved,
        peer.serving(file, _HOT_SESSIONS, tokens + _SPARE_TOKENS, *flags, "--slot-save-path", saved) as server,
    ):
        report = Report(f"{sessions} sessions of {tokens:,} tokens ({setting(client)})")
        ours = [client.session(str(number), _BUDGET) for number in range(sessions)]
        for number, text in enumerate(texts):
            show(Progress("Reading", number, sessions))
            ours[number].add(text)
            _read(server, number, text)
        cases: dict[str, Ask] = {
            "evoke": lambda number, question: iter(ours[number].stream(question, _REPLY_TOKENS)),
            "llama.cpp, prompt cache": _Chats(server, texts).ask,
            "llama.cpp, slot files": _Chats(server, texts).ask_with_file,
        }
        for name, ask in cases.items():
            show(Progress(f"Taking turns: {name}"))
            started = time.perf_counter()
            alone = [_turn(ask, number, own[0]) for number, own in enumerate(facts)]
            alone_rate = 60 * len(alone) / (time.perf_counter() - started)
            with ThreadPoolExecutor(sessions) as threads:
                started, converse = time.perf_counter(), functools.partial(_converse, ask)
                together = [turn for own in threads.map(converse, range(sessions), facts) for turn in own]
                together_rate = 60 * len(together) / (time.perf_counter() - started)
            rates.append(max(alone_rate, together_rate))
            row: Json = {"server": name}
            for case, turns, rate in (("alone", alone, alone_rate), ("all at once", together, together_rate)):
                row[f"first token {case}, s"] = spread([seconds for seconds, *_ in turns], 2)
                row[f"turns a minute {case}"] = round(rate, 1)
            row["tokens a reply"] = round(statistics.mean(count_tokens(text) for _, text, _ in alone + together), 1)
            report.rows.append(row | {f"facts found, of {sessions * _TURNS}": sum(it for *_, it in alone + together)})
    report.bars = [Bar("turns a minute / llama.cpp's best", rates[0] / max(rates[1:]), 5)]
    return report


def _own_text(seed: int, tokens: int, count_tokens: corpus.CountTokens, facts: Sequence[corpus.Fact]) -> str:
    """Every paragraph is marked, so that no two sessions share KV. The marks count towards the length."""
    text = corpus.prose(seed, tokens, lambda each: count_tokens(f"{each} ({seed})"), [it.statement for it in facts])
    return f"Notes {seed}\n\n" + text.replace("\n\n", f" ({seed})\n\n")


def _read(server: Server, number: int, text: str) -> None:
    """The server chooses the slot, as only then does it use its prompt cache."""
    prompt = server.call("/apply-template", {"messages": [{"role": "user", "content": text}]})
    slot = server.call("/completion", prompt | {"n_predict": 1})["id_slot"]
    server.call(f"/slots/{slot}?action=save", {"filename": str(number)})


class _Chats:
    """The clients of llama.cpp's server, which resend their histories."""

    def __init__(self, server: Server, texts: Sequence[str]) -> None:
        self._server, self._histories = server, [[{"role": "user", "content": text}] for text in texts]
        self._free_slots = queue.SimpleQueue[int]()
        for slot in range(_HOT_SESSIONS):
            self._free_slots.put(slot)

    def ask(self, number: int, question: str, slot: int = -1) -> Iterator[str]:
        (history := self._histories[number]).append({"role": "user", "content": question})
        reply, body = "", GREEDY | {"messages": history, "max_tokens": _REPLY_TOKENS, "id_slot": slot}
        for event in self._server.stream(_CHAT, body):
            if piece := event["choices"][0]["delta"].get("content"):
                reply += piece
                yield piece
        history.append({"role": "assistant", "content": reply})

    def ask_with_file(self, number: int, question: str) -> Iterator[str]:
        """The file keeps only the document, so a turn saves nothing, but prefills the earlier turns again."""
        slot = self._free_slots.get()
        try:
            self._server.call(f"/slots/{slot}?action=restore", {"filename": str(number)})
            yield from self.ask(number, question, slot)
        finally:
            self._free_slots.put(slot)


def _converse(ask: Ask, number: int, facts: Sequence[corpus.Fact]) -> list[tuple[float, str, bool]]:
    return [_turn(ask, number, fact) for fact in facts[1:]]


def _turn(ask: Ask, number: int, fact: corpus.Fact) -> tuple[float, str, bool]:
    """The seconds to the first token, the reply, and whether it has the fact."""
    started, pieces = time.perf_counter(), ask(number, fact.question)
    text, seconds = next(pieces, ""), time.perf_counter() - started
    text += "".join(pieces)
    return seconds, text, fact.is_in(text)
