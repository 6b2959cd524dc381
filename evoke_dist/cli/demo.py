"""`evoke demo`: reads a text twelve times larger than the budget, then asks about it from two processes."""

import itertools
import subprocess
import sys
import tempfile
import textwrap
import time
from pydoc_data.topics import topics

import typer

import evoke_dist
from evoke_dist.cli import display, options

_BUDGET = 1024
_CHARACTERS = 48_000
# A model may have memorised the reference, so the demo adds two facts that no model can know to its first pages.
_NOTES = [
    "Note: the review of the assert chapter is tracked in ticket 48213.",
    "Note: the assignment chapter was last revised in Trondheim.",
]
_QUESTIONS = [
    "In which ticket is the review of the assert chapter tracked?",
    "Where was the assignment chapter last revised?",
    "Is it legal to assign to __debug__?",
]
_LATER_QUESTION = "Which built-in variable is True under normal circumstances and False when optimization is requested?"


def demo(model: options.Model = None) -> None:
    """Read Python's language reference on a small budget, and ask about its first pages."""
    text = ""
    for topic, note in itertools.zip_longest(sorted(topics), _NOTES, fillvalue=""):
        if len(text) < _CHARACTERS:
            text += f"{topics[topic]}\n{note}\n\n"
    with tempfile.TemporaryDirectory(prefix="evoke-demo-") as folder:
        with (
            display.progress_bar() as show,
            evoke_dist.connect("", model=model, data_dir=folder, object_store="", progress=show) as client,
        ):
            engine, started = client.info().engines[0], time.perf_counter()
            added = client.session("demo", _BUDGET).add(text, "the Python reference", progress=show)
            show(None)
            print(f"{engine.model} on {engine.device}, kernels: {engine.kernels}")
            seconds = time.perf_counter() - started
            print(f"Read {added.tokens:,} tokens in {seconds:.0f} s, with at most {_BUDGET:,} hot.")
            for question in _QUESTIONS:
                print(f"\n{question}")
                for policy in ("streaming", "evoke"):
                    reply = client.session("demo", policy=policy).ask(question, max_tokens=48, remember=False)
                    print(f"  {policy:<10} {textwrap.shorten(reply.text, 200)}")
                for block in (block for block in reply.recalled if not block.is_filler):
                    print(f"    from {block.tier:<5} | {textwrap.shorten(block.text, 90)}")
                print(f"    {display.summary(reply)}")
        print(f"\nThat process has ended. A second one resumes the session from disk:\n\n{_LATER_QUESTION}", flush=True)
        command = [sys.executable, "-m", "evoke_dist", "ask", "--address", "", "--data-dir", folder]
        command += ["--session", "demo", "--model", engine.model, "--max-tokens", "48", "-q", _LATER_QUESTION]
        raise typer.Exit(subprocess.run(command).returncode)
