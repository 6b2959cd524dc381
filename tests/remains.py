"""Searches files, byte for byte, for what erased text may have left in them."""

import contextlib
import random
import string
from collections import defaultdict

from evoke_dist.engine.session.transcript import Transcript

KINDS = {"text", "token ids", "embeddings", "KV"}


def secret(seed, words=120):
    """Text that shares no run of tokens with any other."""
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(words)) + "."


def traces(pool, name, chosen=lambda message: True, tenant="default"):
    """By kind, byte strings that only these messages of a session have."""
    messages = filter(chosen, Transcript.replayed(pool.peek_log(tenant, name)).messages.values())
    found, keys = defaultdict(set), []
    for message in messages:
        if message.name:
            found["name"].add(message.name.encode())
        for block in (block for block in message.blocks if len(block) >= 12):
            found["text"].add(block.text.encode())
            found["token ids"].add(block.tokens.astype("<i4").tobytes())
            found["embeddings"].add(block.embedding.astype("<f2").tobytes())
            keys += filter(None, [block.key])
    pool.get(keys, lambda key, tier, payload: found["KV"].add(bytes(payload[-64:])))  # of the last layer
    return found


def kinds_in(folder, sought):
    """The kinds of which some file under the folder has a string."""
    found = set()
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # it may be a folder, or have gone
            content = path.read_bytes() if path.is_file() else b""
            found |= {kind for kind, strings in sought.items() if any(each in content for each in strings)}
    return found
