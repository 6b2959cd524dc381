from types import SimpleNamespace

import pytest

from evoke_client.errors import InputError
from evoke_dist.blocks.format import pack
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.integrations.prefixes import contexts, model_fingerprint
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


def test_a_model_is_known_by_its_weights_and_config_wherever_they_are(tmp_path):
    revision = "0" * 40
    folder = tmp_path / "models--some--model/snapshots" / revision
    folder.mkdir(parents=True)
    seen = set()
    for config, weights in [("{}", "one"), ("{}", "another"), ('{"rope_theta": 5}', "another")]:
        (folder / "config.json").write_text(config)
        (folder / "model.safetensors").write_text(weights)
        fingerprint = model_fingerprint(str(folder), None, None, "auto")
        assert model_fingerprint("some/model", revision, str(tmp_path), "auto") == fingerprint
        seen.add(fingerprint)
    assert len(seen) == 3
    for model, load_format in [(str(folder), "dummy"), ("never/downloaded", "auto"), ("s3://bucket/model", "auto")]:
        with pytest.raises(InputError, match="cannot tell which weights"):
            model_fingerprint(model, None, str(tmp_path), load_format)


def test_collection_leaves_prefix_blocks_alone(rig):
    space = KeySpace(*"abcdef")
    keys = [space.prefix(b"context"), space.derived("unreferenced")]
    rig.pool.put([pack(key, b"payload") for key in keys])
    rig.store.tiers.flush()
    assert collection.collect(rig.pool.members, 1e-9)
    assert rig.pool.has(keys) == {keys[0]}
