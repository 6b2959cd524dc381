"""Writes what this release stores, with the models that made it: `python -m tests.formats.make_fixture N`.

Run it once for each new format, and never for an old one: every fixture here must open in every later release.
"""

import dataclasses
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from evoke_client.api.jobs import JobSpec
from evoke_client.api.requests import Question, SessionOptions
from evoke_dist.api import internal
from evoke_dist.jobs.records import JobKey, JobRecord
from evoke_dist.serving.inspection import archive
from evoke_dist.store import survey
from evoke_dist.store.membership import Membership
from evoke_dist.transport import store_pb2 as pb
from tests import tiny
from tests.rig import Rig

SESSIONS = {"plain": {"system": "Be kind."}, "packed": {"codec": "int4", "tenant": "acme"}, "folded": {"policy": "h2o"}}
QUESTION = "Which gate has the code 4711?"
LEDGER = "".join(f"Gate {gate} has the code {4700 + gate}.\n" for gate in range(24))


def make_models(folder):
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    named = {"eos_token": words[2], "pad_token": words[0], "chat_template": tiny.CHATML}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    shape = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tiny.checkpoint(folder / "model", num_attention_heads=1, num_key_value_heads=1, head_dim=16, **shape)
    transformers.BertModel(transformers.BertConfig(num_attention_heads=1, **shape)).save_pretrained(folder / "embedder")
    for name in ("model", "embedder"):
        tokenizer.save_pretrained(folder / name)


def fill(folder):
    rig, expected = Rig(folder / "data/store-0", str(folder / "model"), str(folder / "embedder")), {}
    rig.store.folder.save_membership(Membership(1, (rig.store.folder.store_id,)))
    for name, options in SESSIONS.items():
        session = rig.session(name, budget=448, **options)
        session.add("An early draft.", "ledger")
        session.add(LEDGER, "ledger", priority=2.0)
        session.add("Caf\u00e9 rules.", "rules")
        session.call(internal.Pin, "rules", True)
        reply = session.ask(QUESTION, 6)
        transcript = session.inner.transcript
        expected[name] = {
            "tenant": session.options.tenant,
            "messages": [[each.role, each.name, each.pinned, each.text] for each in transcript.in_order()],
            "context_tokens": transcript.tokens,
        }
    log = pb.LogName(tenant="default", name="plain")
    (folder / "plain.evoke").write_bytes(
        b"".join(archive.write(log, survey.read_log(rig.pool.members, "default", "plain")))
    )
    job = JobRecord(rig.pool, JobKey("default", "job1"))
    job.begin(JobSpec("job1", "gates", SessionOptions("plain"), True, (), (Question(QUESTION),)))
    job.answered(Question(QUESTION), dataclasses.replace(reply, text="Gate 11."))
    job.end("done")
    rig.close()
    (folder / "expected.json").write_text(json.dumps(expected))


def anonymous(member):
    return (
        None
        if member.name.endswith("lock.mdb")
        else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
    )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        tarfile.open(Path(__file__).with_name(f"format-{sys.argv[1]}.tar.xz"), "x:xz") as file,
    ):
        make_models(folder := Path(name))
        fill(folder)
        file.add(folder, ".", filter=anonymous)
