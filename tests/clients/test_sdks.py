"""The stock `openai` and `anthropic` clients."""

import anthropic
import openai
import pydantic
import pytest

from tests.clients.task import KEY, MODEL, QUESTION, SYSTEM, TOOL_QUESTION, Place, Query, streamed_or_not

ABOUT = "Gives the weather in a city."
OPENAI_TOOL = openai.pydantic_function_tool(Query, name="get_weather", description=ABOUT)
ANTHROPIC_TOOL = {"name": "get_weather", "description": ABOUT, "input_schema": Query.model_json_schema()}


@pytest.fixture
def openai_client(url):
    # A retry would hide a failed request.
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def chat(client, streamed, messages, **fields):
    fields |= {"model": MODEL, "messages": [{"role": "system", "content": SYSTEM}, *messages]}
    if not streamed:
        return client.chat.completions.parse(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


def respond(client, streamed, items, **fields):
    fields |= {"model": MODEL, "instructions": SYSTEM, "input": items}
    if not streamed:
        return client.responses.parse(**fields)
    with client.responses.stream(**fields) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert text == response.output_text
    return response


def message(client, streamed, messages, **fields):
    fields |= {"model": MODEL, "system": SYSTEM, "messages": messages, "max_tokens": 256}
    if not streamed:
        return (client.messages.parse if "output_format" in fields else client.messages.create)(**fields)
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


@streamed_or_not
def test_chat_completions_finish_a_tool_loop(openai_client, weather, streamed):
    messages = [user(TOOL_QUESTION)]
    first = chat(openai_client, streamed, messages, tools=[OPENAI_TOOL], tool_choice="required")
    assert first.choices[0].finish_reason == "tool_calls"
    messages.append(first.choices[0].message)
    for call in first.choices[0].message.tool_calls:
        result = weather.get_weather(**dict(call.function.parsed_arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    last = chat(openai_client, streamed, messages, tools=[OPENAI_TOOL])
    assert weather.calls and last.choices[0].message.content
    assert last.choices[0].finish_reason == "stop"
    assert last.usage.prompt_tokens > first.usage.prompt_tokens


@streamed_or_not
def test_chat_completions_give_a_structured_answer(openai_client, streamed):
    completion = chat(openai_client, streamed, [user(QUESTION)], response_format=Place)
    assert isinstance(completion.choices[0].message.parsed, Place)


@streamed_or_not
@pytest.mark.parametrize("stored", [False, True], ids=["resent", "stored"])
def test_responses_finish_a_tool_loop(openai_client, weather, streamed, stored):
    items = [user(TOOL_QUESTION)]
    first = respond(openai_client, streamed, items, tools=[OPENAI_TOOL], tool_choice="required")
    results = [
        {
            "type": "function_call_output",
            "call_id": c.call_id,
            "output": weather.get_weather(**dict(c.parsed_arguments)),
        }
        for c in first.output
        if c.type == "function_call"
    ]
    if stored:
        last = respond(openai_client, streamed, results, tools=[OPENAI_TOOL], previous_response_id=first.id)
    else:
        last = respond(openai_client, streamed, [*items, *first.output, *results], tools=[OPENAI_TOOL])
    assert weather.calls and last.output_text
    assert last.status == "completed"
    assert last.usage.input_tokens > first.usage.input_tokens


@streamed_or_not
def test_responses_give_a_structured_answer(openai_client, streamed):
    assert isinstance(respond(openai_client, streamed, QUESTION, text_format=Place).output_parsed, Place)


def test_a_structured_answer_that_was_cut_is_not_parsed(openai_client):
    most = chat(openai_client, False, [user(QUESTION)], response_format=Place).usage.completion_tokens - 1
    with pytest.raises(openai.LengthFinishReasonError):
        chat(openai_client, False, [user(QUESTION)], response_format=Place, max_tokens=most)
    with pytest.raises(pydantic.ValidationError, match="EOF while parsing"):
        respond(openai_client, False, QUESTION, text_format=Place, max_output_tokens=most)


@streamed_or_not
def test_a_response_can_be_retrieved_until_it_is_deleted(openai_client, streamed):
    response = respond(openai_client, streamed, QUESTION)
    kept = openai_client.responses.retrieve(response.id)
    assert (kept.id, kept.output_text, kept.usage) == (response.id, response.output_text, response.usage)
    openai_client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        openai_client.responses.retrieve(response.id)


@streamed_or_not
def test_messages_finish_a_tool_loop(anthropic_client, weather, streamed):
    messages = [user(TOOL_QUESTION)]
    first = message(anthropic_client, streamed, messages, tools=[ANTHROPIC_TOOL], tool_choice={"type": "any"})
    assert first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": weather.get_weather(**block.input)}
        for block in first.content
        if block.type == "tool_use"
    ]
    messages += [{"role": "assistant", "content": first.content}, user(results)]
    last = message(anthropic_client, streamed, messages, tools=[ANTHROPIC_TOOL])
    assert weather.calls and last.content[0].text
    assert last.stop_reason == "end_turn"


@streamed_or_not
def test_messages_give_a_structured_answer(anthropic_client, streamed):
    assert isinstance(message(anthropic_client, streamed, [user(QUESTION)], output_format=Place).parsed_output, Place)


@streamed_or_not
def test_the_count_of_tokens_is_what_a_message_then_uses(anthropic_client, streamed):
    fields = {"messages": [user(TOOL_QUESTION)], "tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any"}}
    count = anthropic_client.messages.count_tokens(model=MODEL, system=SYSTEM, **fields)
    usage = message(anthropic_client, streamed, **fields).usage
    # In this API, `input_tokens` leaves out whatever went through the cache.
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    assert count.input_tokens == usage.input_tokens + cached > 0
