"""Prompts of an agent's size, and histories that their clients trim."""

import json

import pytest
import torch

from evoke_dist.context.request import task_of
from tests import tiny
from tests.oracle import Oracle
from tests.serving.test_openai import noted, prefilled, said
from tests.serving.test_tools import called, template

ANIMALS = "zebra otter heron camel moose lemur bison gecko raven whale koala llama shrew finch trout viper".split()  # noqa: SIM905


def tool(animal):
    properties = {
        f"{animal}_{name}": {"type": "boolean", "description": f"Whether it is {name}."} for name in ("old", "ill")
    }
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": f"feed_{animal}", "description": f"Feeds the {animal}.", "parameters": parameters},
    }


TOOLS = list(map(tool, ANIMALS))


@pytest.mark.parametrize("native", [False, True])
def test_tools_and_a_system_prompt_past_the_window_are_read_once_and_recalled_whole(serve, tmp_path, shown, native):
    chat_template = template("qwen").replace("{% for m in messages %}", "{% for m in messages if m.role != 'system' %}")
    chat_template = chat_template.replace("Be brief.", "{{ messages[0].content if messages[0].role == 'system' }}")
    model = tiny.checkpoint(tmp_path / "model", template=chat_template if native else tiny.CHATML)
    served, system = serve(model), f"You keep a zoo.\n\n{tiny.with_fact(1500, 'The gecko eats only on Tuesdays.')}"
    messages = [{"role": "system", "content": system}]
    for turn, animal in enumerate(("viper", "gecko", "zebra", "whale")):
        served = serve(model) if turn == 3 else served
        messages.append({"role": "user", "content": f"When do I feed the {animal}?"})
        response = served.chat(messages, extra={"budget": 1400}, tools=TOOLS)
        messages.append(response.choices[0].message)
        assert json.dumps(tool(animal)["function"]) in shown() and "You keep a zoo." in shown()
        assert shown().count("<|im_start|>") == shown().count("<|im_end|>") + 1
        assert ("only on Tuesdays" in shown()) or animal != "gecko"
        assert f"feed_{animal}" in [block["section"] for block in response.evoke["recalled"]]
        assert response.evoke["peak_hot_tokens"] <= 1400 and not response.evoke["recomputed_tokens"]
        assert (prefilled(response) < 150) == bool(turn)
    assert response.usage.prompt_tokens > 3500 and len(served.sessions()) == 1
    other = served.chat([messages[0], *said("Hello.")], extra={"budget": 1400}, tools=TOOLS, tool_choice=TOOLS[5])
    assert prefilled(other) < 100 and "lemur_ill" in shown()
    messages[0]["content"] += "\nIt is noon."
    changed = served.chat([*messages, *said("Hello.")], extra={"budget": 1400}, tools=TOOLS)
    assert prefilled(changed) < 900 and "It is noon." in shown()


def test_every_tools_first_line_stays_in_view_and_used_tools_stay_whole_and_nothing_is_read_twice(serve, shown):
    served = serve()
    tools = [tool(animal) for animal in ANIMALS[:6]]
    for number, each in enumerate(tools):
        each["function"]["description"] += f"\n{tiny.text(90, number)}"
    messages = said("Go.")
    for step, animal in enumerate(["otter", *["heron"] * 5]):
        call = {"id": "c", "type": "function", "function": {"name": f"feed_{animal}", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "c", "content": tiny.text(100, step)}]
        response = served.chat(messages, 1, {"budget": 2048}, tools=tools, prompt_cache_key="k")
        assert all(f'"feed_{each}", "description": "Feeds the {each}.' in shown() for each in ANIMALS[:6])
        assert json.dumps(tools[1]["function"], ensure_ascii=False) in shown()
        assert not step or prefilled(response) < 400
    assert "[...]" in shown().partition("</tools>")[0] and not response.evoke["recomputed_tokens"]


def test_a_later_system_message_is_an_instruction_and_a_users_note_joins_the_task(serve, shown):
    served = serve()
    task = "Find the zebra keeper's code, and tell me nothing else."
    messages = [*said(task, "Shall I?"), {"role": "system", "content": "The user has agreed."}]
    for step in range(4):
        messages += [
            called(f"C{step}"),
            {"role": "tool", "tool_call_id": f"call___C{step}", "content": tiny.text(600, step)},
        ]
        messages += [{"role": "system", "content": f"Step {step} is done."}] if step else said("Be quick about it.")
    served.chat(messages, 1, {"budget": 800})
    transcript = served.rig.session(served.sessions()[0]).inner.transcript
    *_, asked, _ = transcript.in_order()
    assert [message.text for message in task_of(transcript, asked)] == [task, "Be quick about it."]
    assert task in shown() and "Be quick about it." in shown()


def test_a_tiered_system_prompt_is_whole_and_exact_again_once_the_budget_holds_it(rig, tiny_model, sampled):
    system = tiny.with_fact(900, "The gecko eats only on Tuesdays.")
    session = rig.session(budget=400, system=system)
    assert "Tuesdays" in "".join(
        block.text for block in session.ask("When does the gecko eat?", remember=False).recalled
    )
    sampled.clear()
    rig.session(budget=2000).ask("Hello.")
    oracle = Oracle(tiny_model)
    expected = oracle.logits(oracle.prompt(("system", system), ("user", "Hello.")))[-1]
    torch.testing.assert_close(sampled[0], expected, atol=1e-3, rtol=0)


def test_the_task_stays_in_view_behind_long_results_and_chooses_what_is_recalled_of_them(serve, shown):
    served, task = serve(), "Find the zebra keeper's code, and tell me nothing else."
    messages = said("Hello.", "Hi.", "Nice day.", "It is.", task)
    for step, text in enumerate((tiny.text(450), tiny.with_fact(3000, "The zebra keeper's code is 4711.", 1), "Done.")):
        messages += [called(f"C{step}"), {"role": "tool", "tool_call_id": f"call___C{step}", "content": text}]
        served.chat(messages, 2, {"budget": 800})
        assert shown().count(task) == 1 and f"C{step}" in shown() and ("4711" in shown()) == bool(step)
    served.chat([*messages, {"role": "user", "content": "A reminder from the harness."}], 2, {"budget": 800})
    assert task in shown()


def grown(served, script, turns, **options):
    texts = []
    for turn in range(turns):
        script(noted(turn))
        texts.append(f"Crate {turn}. {tiny.TEXT[turn * 200 :][:200]}")
        texts.append(served.chat(said(*texts), 40, **options).choices[0].message.content)
    return texts


@pytest.mark.parametrize("budget", [400, 2000])
@pytest.mark.parametrize("kept_first", [0, 2])
def test_a_sliding_window_prefills_only_the_new_message_even_after_a_restart(serve, script, budget, kept_first):
    texts = grown(served := serve(), script, 8, extra={"budget": budget})
    for turn in range(6):
        served = serve() if turn == 3 else served
        script(noted(8 + turn))
        texts = [*texts[:kept_first], *texts[kept_first + 2 :], f"Box {turn} is here."]
        response = served.chat(said(*texts), 40, extra={"budget": budget})
        texts.append(response.choices[0].message.content)
        assert prefilled(response) < 120 and not response.evoke["recomputed_tokens"]
    (name,) = served.sessions()
    assert [each.text for each in served.rig.session(name).inner.transcript.in_order()[1:]] == texts


@pytest.mark.parametrize("headers", [{}, {"X-Evoke-Session": "s"}])
def test_a_compacted_history_prefills_only_its_summary(serve, script, headers):
    texts = grown(served := serve(), script, 8, extra_headers=headers)
    script("A summary.")
    served.chat(said(*texts, "Summarise."), extra_headers=headers)
    texts = ["So far: a summary.", "Right.", *texts[-8:]]
    for question in ("And now?", "And then?"):
        script("Noted.")
        assert prefilled(served.chat(said(*texts, question), extra_headers=headers)) < 60
        texts += [question, "Noted."]
    (name,) = served.sessions()
    turns = [each.text for each in served.rig.session(name).inner.transcript.in_order()[1:]]
    assert turns[-len(texts) :] == texts and len(turns) == len(texts) + 8 * bool(headers)


@pytest.mark.parametrize("steps", [2, 4])
def test_clearing_an_old_tool_result_keeps_the_kv_after_it(serve, script, steps):
    served, messages = serve(), said("Go.")
    for step in range(steps + 1):
        script('<tool_call>\n{"name": "feed_zebra", "arguments": {}}\n</tool_call>' if step < steps else "Done.")
        messages.append(reply := served.chat(messages, 99, tools=TOOLS[:1]).choices[0].message)
        for call in reply.tool_calls or ():
            messages.append({"role": "tool", "tool_call_id": call.id, "content": tiny.text(200, step)})
    messages[2]["content"] = "[cleared]"
    assert prefilled(served.chat([*messages, *said("Next.")], tools=TOOLS[:1])) < 80 and len(served.sessions()) == 1
