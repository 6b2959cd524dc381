"""The examples in the README and docs/, run in order as a reader would, on a tiny model."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.command import evoke, serving
from tests.multinode import Nodes
from tests.operations.site import printed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = ("make ", "ray up", "pip install", "vllm serve", "sglang serve")  # other make targets do these
FILES = {"toml": "keys.toml", "json": "jobs.jsonl"}


def examples(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(language, text):
    if language == "console":
        return [line[2:] for line in text.splitlines() if line.startswith("$ ")]
    return [line.split("  #")[0] for line in re.split(r"\n(?! )", text.strip()) if not line.startswith(ELSEWHERE)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, tiny_model, tiny_embedder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MODEL": tiny_model, "EMBEDDER": tiny_embedder, "DATA_DIR": tmp_path / "data"}.items():
        monkeypatch.setenv(f"EVOKE_{name}", str(value))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for number, (name, tokens) in enumerate({"report": 1500, "harbour": 900, "lease": 600, "rules": 20}.items()):
        Path(f"{name}.md").write_text(tiny.text(tokens, number))
    ours = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": tiny_model, "/srv/evoke": f"{tmp_path}/srv", "0.0.0.0": "127.0.0.1"}

    with contextlib.ExitStack() as running:
        if page.name == "cluster.md":  # what `ray up` would leave
            ours["ray://HEAD:10001"] = running.enter_context(contextlib.closing(Nodes(1, monkeypatch))).address
            evoke("deploy", "--address", ours["ray://HEAD:10001"], "--data-dir", ours["/srv/evoke"], status=0)
        for language, text in examples(page):
            for theirs, own in ours.items():
                text = text.replace(theirs, own)
            if language in FILES:
                Path(FILES[language]).write_text(text)
            elif language == "python":
                subprocess.run([sys.executable, "-c", text], env=os.environ | {"EVOKE_DATA_DIR": "other"}, check=True)
            for line in commands(language, text) if language in ("sh", "console") else ():
                if line.startswith("evoke inspect block "):
                    line = f"evoke inspect block {printed('inspect', 'blocks', '--session', 'review')[0]['key']}"
                if line.startswith("evoke serve"):
                    running.enter_context(serving(*line.split()[2:]))
                elif not line.startswith("grpcurl") or shutil.which("grpcurl"):
                    done = subprocess.run(line, shell=True, input="Hello\n", capture_output=True, text=True)
                    assert done.returncode == 0, f"{line}\n{done.stderr}"
                    assert not line.startswith("evoke plan") or done.stdout in text


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
