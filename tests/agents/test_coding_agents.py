"""Real coding agents finish a long task. Small models cannot drive them, so the model's tokens are scripted."""

import itertools
import json
import random
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.agents.conftest import HERE, Step

BUDGET = 8192
FILES = 22
TASK = "Read every module, then make the last one return its true rate. The ticket is OTTER-5521."
OLD = "    return 0  # wrong"
NEW = "    return RATE"
WORDS = ["crate", "berth", "pallet", "ledger", "tariff", "vessel", "cargo", "invoice", "harbour", "manifest"]


def patch(path):
    return f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{OLD}\n+{NEW}\n*** End Patch\n"


class Agent(NamedTuple):
    heading: str
    read: Callable
    edit: Callable
    change: Callable = lambda lines: lines
    budget: int = BUDGET


AGENTS = {
    "codex": Agent(
        "Codex CLI",
        lambda path: ("exec_command", {"cmd": f"cat {path.name}"}),
        lambda path: ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch(path)}END"}),
    ),
    "codex-default-model": Agent(
        "Codex CLI",
        lambda path: ("exec", {"input": f'text((await tools.exec_command({{cmd: "cat {path.name}"}})).output);'}),
        lambda path: ("exec", {"input": f"await tools.apply_patch({json.dumps(patch(path))});"}),
        lambda lines: lines.replace("--model evoke", ""),
        budget=12_288,  # its one tool has 5,000 tokens
    ),
    "claude": Agent(
        "Claude Code",
        lambda path: ("Read", {"file_path": str(path)}),
        lambda path: ("Edit", {"file_path": str(path), "old_string": OLD, "new_string": NEW}),
    ),
    "opencode": Agent(
        "opencode",
        lambda path: ("read", {"filePath": str(path)}),
        lambda path: ("edit", {"filePath": str(path), "oldString": OLD, "newString": NEW}),
    ),
    "vercel": Agent(
        "Vercel AI SDK",
        lambda path: ("read", {"path": path.name}),
        lambda path: ("edit", {"path": path.name, "old": OLD, "replacement": NEW}),
        lambda lines: lines.replace("agent.mjs", str(HERE / "agent.mjs")),
    ),
}


def write_modules(project, count):
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    paths = [project / f"module_{number}.py" for number in range(count)]
    for number, path in enumerate(paths):
        choose = random.Random(number).choice
        lines = [f"{choose(WORDS)}_{number}_{line} = {choose(WORDS)}.{choose(WORDS)}({line})" for line in range(70)]
        path.write_text("\n".join([f"RATE = {number + 100}", *lines, "def rate():", OLD, ""]))
    return paths


def steps_for(agent, paths):
    reads = [Step(*agent.read(path), f"Now {path.name}." if at % 3 else "") for at, path in enumerate(paths)]
    return [*reads, Step(*agent.edit(paths[-1])), Step(None, {}, "The rate is fixed.")]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_finishes_a_long_task(stage, name):
    agent = AGENTS[name]
    paths = write_modules(stage.project, FILES)
    originals = [path.read_text() for path in paths]
    steps = steps_for(agent, paths)
    assert "The rate is fixed." in stage.run(agent.heading, TASK, steps, agent.change, agent.budget)
    assert paths[-1].read_text().endswith(f"def rate():\n{NEW}\n")
    assert steps[-1].counted.prompt_tokens > 3 * agent.budget
    assert len({step.counted.session for step in steps}) == 1
    for at, step in enumerate(steps):
        prompt = step.counted.reply.prompt
        assert TASK in prompt
        tools = {tool["function"]["name"]: tool for tool in json.loads(step.history.tools)}
        for offered, tool in tools.items():
            line = tool["function"].get("description", "").strip().partition("\n")[0][:400]
            assert f'"name": "{offered}"' in prompt, (at, offered)
            assert json.dumps(line, ensure_ascii=False)[1:-1] in prompt, (at, offered)
        for used in {earlier.tool for earlier in steps[:at]}:
            assert json.dumps(tools[used], ensure_ascii=False) in prompt, (at, used)
        if at:
            last_read = originals[min(at, FILES) - 1]
            assert all(line.strip() in prompt for line in last_read.splitlines()), at
    cached = [step.counted.cached_tokens / before.counted.prompt_tokens for before, step in itertools.pairwise(steps)]
    overall = sum(step.counted.cached_tokens for step in steps) / sum(step.counted.prompt_tokens for step in steps)
    print(f"{name}: {steps[-1].counted.prompt_tokens} tokens; {overall:.1%} of all requests' tokens were cached")
    assert min(cached) >= 0.9 and overall >= 0.9


def texts_in(step):
    return "\n".join(message.text for message in step.history.messages)


def test_codex_compacts_its_history_and_goes_on(stage):
    agent = AGENTS["codex"]
    paths = write_modules(stage.project, 4)
    steps = steps_for(agent, paths)
    limited = "codex exec -c model_auto_compact_token_limit=13000"
    stage.run(agent.heading, TASK, steps, lambda lines: lines.replace("codex exec", limited), BUDGET)
    assert NEW in paths[-1].read_text()
    assert stage.side_requests
    assert stage.side_reply in texts_in(steps[-1]) and "RATE = 100" not in texts_in(steps[-1])


def test_claude_code_goes_on_after_an_image_a_tool_search_and_a_subagent(stage):
    agent = AGENTS["claude"]
    paths = write_modules(stage.project, 1)
    picture = stage.project / "map.png"
    picture.write_bytes((HERE.parents[1] / "docs/plots/session-map.png").read_bytes())
    errand = {"description": "Count", "prompt": "Count the modules.", "run_in_background": False}
    subagent = Step(None, {}, "There is one module.")
    steps = [
        Step(*agent.read(picture)),
        Step("ToolSearch", {"query": "select:NotebookEdit"}),
        Step("Agent", errand),
        subagent,
        *steps_for(agent, paths),
    ]
    stage.run(agent.heading, TASK, steps, budget=BUDGET)
    assert NEW in paths[-1].read_text()
    for text in ("[image left out", "The tool NotebookEdit can now be called.", subagent.text):
        assert text in texts_in(steps[-1])
    assert len({step.counted.session for step in steps if step is not subagent}) == 1


def test_opencode_goes_on_after_an_image(stage):
    agent = AGENTS["opencode"]
    paths = write_modules(stage.project, 1)
    picture = stage.project / "map.png"
    picture.write_bytes((HERE.parents[1] / "docs/plots/session-map.png").read_bytes())
    steps = [Step(*agent.read(picture)), *steps_for(agent, paths)]
    stage.run(agent.heading, TASK, steps, budget=BUDGET)
    assert NEW in paths[-1].read_text() and stage.side_requests
    assert len({step.counted.session for step in steps}) == 1
