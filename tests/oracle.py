"""What transformers computes, for whole conversations and for working sets of moved blocks."""

import sys

import torch
import transformers

from evoke_dist.engine.kv.working_set import WorkingSet


class Oracle:
    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        is_wrapped = config.get_text_config() is not config
        kind = transformers.AutoModelForMultimodalLM if is_wrapped else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def prompt(self, *messages):
        turns = [{"role": role, "content": content} for role, content in messages]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    @torch.inference_mode()
    def greedy(self, prompt, count, **options):
        tokens = self.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, **options)
        return self.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)

    @torch.inference_mode()
    def behind(self, context, tokens):
        """Logits, and each layer's unrotated keys and values, for tokens that follow blocks placed end to end."""
        body, cache = self.model.model, transformers.DynamicCache()
        rotate = sys.modules[type(body).__module__].apply_rotary_pos_emb
        for index in range(len(body.layers) if context else 0):
            keys, values = (torch.cat([block[index][side] for block in context], dim=2) for side in (0, 1))
            cos, sin = body.rotary_emb(keys, torch.arange(keys.shape[2])[None])
            cache.update(rotate(keys, keys, cos, sin)[1], values, index)
        seen, hooks = [], []
        for layer in body.layers:
            attention = layer.self_attn
            for module in (getattr(attention, "k_norm", attention.k_proj), attention.v_proj):
                hooks.append(module.register_forward_hook(lambda _, __, output: seen.append(output)))
        logits = self.model(torch.tensor([tokens]), past_key_values=cache).logits[0, -1]
        for hook in hooks:
            hook.remove()
        heads = [x.view(1, len(tokens), self.model.config.num_key_value_heads, -1).transpose(1, 2) for x in seen]
        return logits, list(zip(heads[::2], heads[1::2], strict=True))

    @torch.inference_mode()
    def behind_layers(self, layers, tokens):
        """Logits, where each layer has unrotated keys and values [kv_heads, tokens, dim] of a length of its own."""
        body, cache = self.model.model, transformers.DynamicCache()
        rotate, x = sys.modules[type(body).__module__].apply_rotary_pos_emb, body.embed_tokens(torch.tensor([tokens]))
        for index, (layer, (keys, values)) in enumerate(zip(body.layers, layers, strict=True)):
            held, positions = keys.shape[1], torch.arange(keys.shape[1] + len(tokens))[None]
            cache.update(
                rotate(keys[None], keys[None], *body.rotary_emb(x, positions[:, :held]))[1], values[None], index
            )
            mask = torch.full((1, 1, len(tokens), held + len(tokens)), -torch.inf).triu(held + 1)
            x = layer(x, mask, past_key_values=cache, position_embeddings=body.rotary_emb(x, positions[:, held:]))
        return self.model.lm_head(body.norm(x))[0, -1]


class Shadow:
    """Repeats every prefill of the engine in transformers, keeping its own copy of each block's KV."""

    def __init__(self, oracle, monkeypatch):
        self.blocks, self.logits = {}, None
        prefill = WorkingSet._prefill

        def shadowed(attended, chunk, *arguments, **named):
            for part in chunk:
                context = [self.blocks[before.key] for before in attended.parts[: attended.parts.index(part)]]
                self.logits, self.blocks[part.key] = oracle.behind(context, part.span.tokens.tolist())
            return prefill(attended, chunk, *arguments, **named)

        monkeypatch.setattr(WorkingSet, "_prefill", shadowed)
