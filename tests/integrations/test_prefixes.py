from types import SimpleNamespace

import pytest

from evoke_dist.blocks.format import pack
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.integrations.prefixes import contexts
from evoke_dist.store import collection


def request(lora=None, salt=None, image=None, embeds=None):
    media = [SimpleNamespace(identifier=image, mm_position=SimpleNamespace(offset=20, length=4))] if image else []
    lora = lora and SimpleNamespace(lora_name="same", lora_path=str(lora))
    return SimpleNamespace(
        prompt_token_ids=list(range(50)), lora_request=lora, cache_salt=salt, mm_features=media, prompt_embeds=embeds
    )


def test_adapters_salts_and_images_never_share_a_block(tmp_path):
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"one")
    plain, adapted = contexts(request(), 16), contexts(request(lora=tmp_path), 16)
    weights.write_bytes(b"another, under the same name")
    others = [contexts(each, 16) for each in (request(lora=tmp_path), request(salt="a"), request(salt="b"))]
    cat, dog = (contexts(request(image=name), 16) for name in ("cat", "dog"))
    assert cat[0] == dog[0] == plain[0]  # it ends before the image
    assert len({*plain, *adapted, *cat, *dog, *(each for found in others for each in found)}) == 5 * 3 + 2 * 2
    assert contexts(request(), 16) == plain


@pytest.mark.parametrize("unknown", [{"lora": "somebody/on-the-hub"}, {"embeds": object()}])
def test_what_cannot_be_identified_is_not_cached(unknown):
    assert contexts(request(**unknown), 16) == []


def test_collection_leaves_prefix_blocks_alone(rig):
    space = KeySpace(*"abcdef")
    keys = [space.prefix(b"context"), space.derived("unreferenced")]
    rig.pool.put([pack(key, b"payload") for key in keys])
    rig.store.tiers.flush()
    assert collection.collect(rig.pool.members, 1e-9)
    assert rig.pool.has(keys) == {keys[0]}
