"""Questions about structured files, asked of the whole file and of the right passage alone; and about real code."""

import ast
import importlib
import inspect
import random
from collections import Counter
from collections.abc import Iterator

from evoke_client import Client, Session
from evoke_dist.bench.quality import structured

COUNT = 20
_MODULES = ("shlex", "textwrap", "fnmatch", "sched", "queue", "netrc")  # of Python's standard library
_ABOUT_A_DEFINITION = ("What does {} do?", "Where is {} defined?", "Which arguments does {} take?", "Explain {}.")


def answers(client: Client, seed: int, budget: int) -> Iterator[tuple[str, int, int]]:
    """For each file: its name, and the right answers from the right passage alone and from the whole file."""
    empty = client.session("no text", budget)
    for file in structured.files(seed, COUNT):
        (session := client.session(file.name, budget)).add(file.text, file.name)
        alone = sum(case.answer in _reply(empty, f"{case.passage}\n\n{case.question}") for case in file.cases)
        yield file.name, alone, sum(case.answer in _reply(session, case.question) for case in file.cases)


def definitions_cited(session: Session, seed: int) -> int:
    """Counts the functions and classes, asked for by name, whose first line is recalled and cited."""
    rng, defined = random.Random(seed), list[tuple[str, str, int]]()
    for module in _MODULES:
        session.add(source := inspect.getsource(importlib.import_module(module)), file := f"{module}.py")
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.ClassDef))
        defined += ((node.name, file, node.lineno) for node in nodes)
    counts, found = Counter(name for name, _, _ in defined), 0
    for name, file, line in rng.sample([each for each in defined if counts[each[0]] == 1], COUNT):
        reply = session.ask(rng.choice(_ABOUT_A_DEFINITION).format(name), max_tokens=1, remember=False)
        cited = ((each.first_line or 0, each.last_line or 0) for each in reply.recalled if each.name == file)
        found += any(first <= line <= last for first, last in cited)
    return found


def _reply(session: Session, prompt: str) -> str:
    return session.ask(prompt, max_tokens=32, remember=False).text
