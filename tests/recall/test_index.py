import numpy as np
import pytest
import torch
import transformers

from evoke_dist.blocks.summary import Summary
from evoke_dist.model import hub
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import Query, SummaryIndex

TEXTS = [
    "My dog was sick, so we went to the vet.",
    "The invoice XK-2291 is due in March.",
    "The invoice XK-7310 is due in March.",
    "Bake the bread for forty minutes.",
    "会议定在星期四下午举行。",
    "他们昨天去了图书馆。",
]


@pytest.fixture(scope="module")
def embed():
    return Embedder(hub.fetch(DEFAULT_EMBEDDER), torch.device("cpu"))


def blocks(embed, texts):
    return [Summary(id, np.zeros(1), text, message=id, embedding=embed([text])[0]) for id, text in enumerate(texts)]


def search(embed, index, query):
    return [(match.block.text, match.score) for match in index.search([Query(query)], embed([query]), 10)]


@pytest.mark.parametrize(
    ("query", "expected"), [("Was the puppy ill?", 0), ("When is XK-2291 due?", 1), ("会议是什么时候", 4)]
)
def test_blocks_are_found_by_meaning_and_by_words(embed, query, expected):
    index = SummaryIndex(embed.width)
    index.add(blocks(embed, TEXTS))
    assert search(embed, index, query)[0][0] == TEXTS[expected]


def test_one_stray_word_does_not_outweigh_the_meaning(embed):
    index = SummaryIndex(embed.width)
    index.add(blocks(embed, [*TEXTS, "The compiler is exactly as fast as before."]))
    assert search(embed, index, "Why exactly did my puppy need an animal doctor?")[0][0] == TEXTS[0]


def test_a_removed_block_affects_no_score(embed):
    index, without, every = SummaryIndex(embed.width), SummaryIndex(embed.width), blocks(embed, TEXTS)
    for block in every:
        index.add([block])
    index.remove(every[:2])
    without.add(every[2:])
    assert search(embed, index, "invoice due") == search(embed, without, "invoice due")
    index.remove(every)
    assert search(embed, index, "invoice due") == []


def test_embeddings_match_transformers(embed):
    folder = hub.fetch(DEFAULT_EMBEDDER)
    encoder, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text, ours in zip(TEXTS, embed(TEXTS), strict=True):
        expected = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
        assert torch.cosine_similarity(torch.tensor(ours).float(), expected, dim=0) > 0.999
