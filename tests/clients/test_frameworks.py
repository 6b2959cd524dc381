"""Agent frameworks with their default settings, apart from the address, the key and the model's name."""

import asyncio

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from tests.clients.task import FORECAST, KEY, MODEL, QUESTION, SYSTEM, TOOL_QUESTION, Place, streamed_or_not

pydantic_providers = pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
langchain_models = pytest.mark.parametrize("chat_model", [ChatOpenAI, ChatAnthropic])


@pytest.fixture(autouse=True)
def addresses(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)


@pytest.fixture(scope="module")
def run():
    # The frameworks keep connections between runs, and a connection belongs to one event loop.
    with asyncio.Runner() as runner:
        yield runner.run


async def run_openai_agent(streamed, question, **fields):
    agent = agents.Agent(name="assistant", instructions=SYSTEM, model=MODEL, **fields)
    # Otherwise the part of the model's name before the slash is taken for a provider.
    config = agents.RunConfig(model_provider=agents.OpenAIProvider())
    if not streamed:
        return await agents.Runner.run(agent, question, run_config=config)
    result = agents.Runner.run_streamed(agent, question, run_config=config)
    async for _ in result.stream_events():
        pass
    return result


async def run_pydantic_agent(provider, streamed, question, **fields):
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", instructions=SYSTEM, **fields)
    if not streamed:
        result = await agent.run(question)
        return result.output, result.all_messages()
    async with agent.run_stream(question) as result:
        return await result.get_output(), result.all_messages()


@streamed_or_not
def test_the_agents_sdk_finishes_a_tool_loop(run, weather, streamed):
    tools = [agents.function_tool(weather.get_weather)]
    settings = agents.ModelSettings(tool_choice="required")  # the SDK drops it after the first call
    result = run(run_openai_agent(streamed, TOOL_QUESTION, tools=tools, model_settings=settings))
    assert weather.calls and result.final_output
    assert FORECAST in [item.output for item in result.new_items if item.type == "tool_call_output_item"]


@streamed_or_not
def test_the_agents_sdk_gets_a_structured_answer(run, streamed):
    assert isinstance(run(run_openai_agent(streamed, QUESTION, output_type=Place)).final_output, Place)


@streamed_or_not
@pydantic_providers
def test_pydantic_ai_finishes_a_tool_loop(run, weather, provider, streamed):
    def settings(_):
        return {} if weather.calls else {"tool_choice": "required"}

    fields = {"tools": [weather.get_weather], "model_settings": settings}
    answer, messages = run(run_pydantic_agent(provider, streamed, TOOL_QUESTION, **fields))
    assert weather.calls and answer
    assert FORECAST in [part.content for part in messages[-2].parts]


@streamed_or_not
@pydantic_providers
def test_pydantic_ai_gets_a_structured_answer(run, provider, streamed):
    answer, messages = run(run_pydantic_agent(provider, streamed, QUESTION, output_type=Place))
    assert isinstance(answer, Place)
    # It asks again after an invalid answer, which would hide one.
    assert [message.kind for message in messages].count("response") == 1


@streamed_or_not
@langchain_models
def test_langchain_finishes_a_tool_loop(weather, chat_model, streamed):
    @wrap_model_call
    def require_one_call(request, handler):
        return handler(request if weather.calls else request.override(tool_choice="any"))

    model = chat_model(model=MODEL)
    agent = create_agent(model, [weather.get_weather], system_prompt=SYSTEM, middleware=[require_one_call])
    question, limit = {"messages": [("user", TOOL_QUESTION)]}, {"recursion_limit": 10}
    if streamed:
        # Only the mode "messages" makes the model stream.
        *_, (_, state) = agent.stream(question, limit, stream_mode=["messages", "values"])
    else:
        state = agent.invoke(question, limit)
    *_, result, answer = state["messages"]
    assert weather.calls and result.content == FORECAST and answer.text


@streamed_or_not
@langchain_models
def test_langchain_gets_a_structured_answer(chat_model, streamed):
    model = chat_model(model=MODEL).with_structured_output(Place)
    assert isinstance(list(model.stream(QUESTION))[-1] if streamed else model.invoke(QUESTION), Place)
