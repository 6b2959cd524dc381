"""The real server and engine on a tiny model whose tokens are scripted, and agents that run as the docs say."""

import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers

from evoke_dist.api.internal import Chat
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.serving import server
from evoke_dist.serving.access import Access
from tests import tiny
from tests.serving.conftest import Direct

HERE = Path(__file__).parent
TEMPLATE = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It has a real tokenizer and template, so that the agents' prompts have their real sizes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TEMPLATE.read_text()
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny.checkpoint(
        tmp_path_factory.mktemp("model"), vocab_size=len(tokenizer), max_position_embeddings=32_768, **sizes
    )
    tokenizer.save_pretrained(folder)
    return folder


@dataclasses.dataclass
class Step:
    tool: str | None  # the one that the reply calls, by the name that the model sees
    arguments: dict
    text: str = ""
    history: object = None  # these two are known once it has run
    counted: object = None

    @property
    def reply(self):
        call = json.dumps({"name": self.tool, "arguments": self.arguments})
        return f"{self.text}\n<tool_call>\n{call}\n</tool_call>".lstrip() if self.tool else self.text


class Stage:
    """Gives each request that has tools the next step as its reply, and any other request `side_reply`."""

    def __init__(self, rig, folder, monkeypatch):
        self.project = folder / "project"
        self.side_reply = "A short summary of the work."
        self.side_requests = []
        self.refusals = []
        self._home = folder / "home"
        self._rig = rig
        self._steps = iter(())
        self._tokens = {}  # of each request's reply, by its seed
        self.project.mkdir()
        self._home.mkdir()
        params = ReplySampler.params

        def scripted(sampler, ahead=0):
            tokens = self._tokens[sampler._question.seed]
            at = min(sampler._counts.total() + ahead, len(tokens) - 1)
            return dataclasses.replace(params(sampler, ahead), bias={tokens[at]: 1e4})  # a grammar still applies

        monkeypatch.setattr(ReplySampler, "params", scripted)

    def run(self, heading, task, steps, change=lambda lines: lines, budget=None):
        """Runs the lines under this heading of docs/agents.md, with an empty home and nothing of our environment."""
        page = (HERE.parents[1] / "docs/agents.md").read_text()
        lines = change(re.search(rf"^### {heading}\n\n```bash\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1])
        folders = [HERE / "node_modules/.bin", Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
        self._steps = iter(steps)
        http = server.HttpServer(self._submit, Access(), server.Listening(defaults=server.Defaults(budget)))
        try:
            done = subprocess.run(
                ["bash", "-ec", lines.replace("YOUR TASK", task)],
                cwd=self.project,
                env={"HOME": str(self._home), "PATH": os.pathsep.join(map(str, folders))},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=280,
            )
        finally:
            http.close()
        print(done.stdout[-2000:], done.stderr[-2000:])
        assert not self.refusals
        assert done.returncode == 0
        assert all(step.counted for step in steps)
        return done.stdout

    def _submit(self, call, *others):
        submit = Direct(self._rig).submit
        if not isinstance(call, Chat):
            return submit(call, *others)
        step = next(self._steps) if call.history.tools else Step(None, {}, self.side_reply)
        if not call.history.tools:
            self.side_requests.append(step)
        step.history = call.history
        model = self._rig.engine.model
        self._tokens[call.question.seed] = [*model.template.encode(step.reply).tolist(), max(model.end_tokens)]
        handle = submit(dataclasses.replace(call, question=dataclasses.replace(call.question, echo=True)), *others)
        handle.future.add_done_callback(lambda done: setattr(step, "counted", done.result()))
        return handle


@pytest.fixture
def stage(start, model, tmp_path, monkeypatch):
    stage = Stage(start(model), tmp_path, monkeypatch)
    measured = server.HttpMetrics

    def recording(app, routes):
        async def recorded(scope, receive, send):
            async def record(message):
                if message.get("status", 200) != 200 and scope["method"] == "POST":
                    stage.refusals.append((scope["path"], message["status"]))
                elif stage.refusals and b'"error"' in message.get("body", b""):
                    stage.refusals.append(message["body"][:300])
                await send(message)

            await app(scope, receive, record)

        return measured(recorded, routes)

    monkeypatch.setattr(server, "HttpMetrics", recording)
    return stage
