"""The prompt that a reply saw, at once and later."""

from evoke_dist.engine.session.traces import prompt_text
from tests import tiny

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def logged_prompts(session):
    inner = session.inner
    traces = inner.transcript.traces.newest_first(inner.transcript.spans)
    return {each["turn"]: prompt_text(each, inner.transcript.spans, inner.template.decode_prompt) for each in traces}


def test_a_prompt_that_fits_is_the_templates(rig):
    session = rig.session()
    wanted = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "Hi"}], None, None, None, True, tokenize=False
    )
    assert session.ask("Hi", remember=False).prompt is None
    assert session.ask("Hi", echo=True).prompt == wanted


def test_every_turns_prompt_outlasts_a_restart_and_a_compaction_but_not_a_removal(start):
    session = start().session(budget=400)
    session.add(tiny.text(1500), "kept")
    session.add(FACT, "secret")
    questions = QUESTION, "And then?", f"{tiny.text(900, 2)} Why?"
    prompts = {n: session.ask(text, echo=True, request_id=str(n)).prompt for n, text in enumerate(questions, 1)}
    assert FACT in prompts[1] and "[...]" in prompts[1]
    session.inner.durable.compact()
    session = start().session()
    assert logged_prompts(session) == prompts
    assert session.ask(QUESTION, echo=True, request_id="1").prompt == prompts[1]
    session.remove("secret")
    left = logged_prompts(session)
    assert "[removed]" in left[1] and QUESTION in left[1]
    assert not any("4711" in text or "secret" in text for text in left.values())


def test_a_named_source_that_does_not_fit_is_reported(rig):
    session = rig.session(budget=400)
    session.add(tiny.text(1500), "long.txt")
    session.add(FACT, "short.txt")
    assert session.ask("Summarise short.txt", remember=False).stats.named_share == 1
    assert 0 < session.ask("Summarise long.txt", remember=False).stats.named_share < 0.3
    assert 0 < session.ask("Summarise it.", remember=False, sources=("long.txt",)).stats.named_share < 0.3
    assert session.ask("Summarise long.txt", remember=False, scope="all").stats.named_share == 1
