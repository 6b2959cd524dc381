"""An agent with two tools, on OpenAI's own client.

Start `evoke serve`, then: python examples/agent.py "How many crates of plums do we have?"
"""

import argparse
import json

from openai import OpenAI

STOCK = {"apples": 120, "pears": 45, "plums": 7}
PRICES = {"apples": 14.5, "pears": 18.0, "plums": 22.5}
FRUIT = {"type": "object", "properties": {"fruit": {"enum": list(STOCK)}}, "required": ["fruit"]}
TOOLS = {
    "count_crates": ("Tells how many crates of a fruit are in stock.", lambda fruit: f"{STOCK[fruit]} crates"),
    "get_price": ("Tells what a crate of a fruit costs.", lambda fruit: f"{PRICES[fruit]} euros"),
}
MAX_STEPS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()

    client = OpenAI(base_url=f"{arguments.url}/v1", api_key="unused")
    tools = [
        {"type": "function", "function": {"name": name, "description": about, "parameters": FRUIT, "strict": True}}
        for name, (about, _) in TOOLS.items()
    ]
    messages = [{"role": "user", "content": arguments.task}]
    for step in range(MAX_STEPS):
        choice = "auto" if step else "required"  # a small model seldom reaches for a tool by itself
        response = client.chat.completions.create(model="any", messages=messages, tools=tools, tool_choice=choice)
        messages.append(reply := response.choices[0].message)
        if not reply.tool_calls:
            return print(reply.content)
        for call in reply.tool_calls:
            result = TOOLS[call.function.name][1](**json.loads(call.function.arguments))
            print(f"{call.function.name}({call.function.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"There was no answer after {MAX_STEPS} steps.")


if __name__ == "__main__":
    main()
