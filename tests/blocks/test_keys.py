import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from evoke_dist.blocks.keys import NO_CONTEXT, KeySpace, extend_context

SPACE = KeySpace("weights", "rope", "torch.bfloat16", "layout", "raw", "tenant")
TOKENS = np.array([1, 2, 3], np.int32)


@pytest.mark.parametrize("hash_seed", ["0", "1", "random"])
def test_keys_equal_fixed_values_in_every_process(hash_seed):
    program = (
        "import numpy; from evoke_dist.blocks.keys import *;"
        f"space = {SPACE!r}; tokens = numpy.array([1, 2, 3]); first = space.block(NO_CONTEXT, tokens);"
        "print(first.hex(), space.block(extend_context(NO_CONTEXT, first), tokens).hex())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": hash_seed})
    assert printed.decode().split() == [
        "e70322c3b474b35158e55252e8b1323d3b05cfd34c0d63b28e87970ef925e902",
        "e70322c3b474b351e50d9c72327973be901f9b7667bff69fc899c0c72de9856b",
    ]


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(KeySpace)])
def test_every_part_of_the_key_space_changes_the_key(field):
    other = dataclasses.replace(SPACE, **{field: "other"})
    key = SPACE.block(NO_CONTEXT, TOKENS)
    assert other.block(NO_CONTEXT, TOKENS) != key
    assert SPACE.owns(key)
    assert not other.owns(key)


def test_tokens_context_and_its_order_change_the_key():
    first, second = SPACE.block(NO_CONTEXT, TOKENS), SPACE.block(NO_CONTEXT, TOKENS[::-1])
    contexts = [extend_context(extend_context(NO_CONTEXT, a), b) for a, b in ((first, second), (second, first))]
    assert len({first, second, *(SPACE.block(context, TOKENS) for context in contexts)}) == 4
