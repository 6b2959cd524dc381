"""What every client is asked to do. The model is small, so each field has only a few valid values."""

from typing import Literal

import pytest
from pydantic import BaseModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "unused"
SYSTEM = "Answer in one short sentence."
TOOL_QUESTION = "What is the weather in Paris?"
FORECAST = "It is sunny."
QUESTION = "What is the capital of France?"

City = Literal["Paris", "Rome"]

streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Place(BaseModel):
    """A city."""

    city: City
    in_europe: bool


class Query(BaseModel):
    city: City
    celsius: bool


class Weather:
    """A tool that keeps its calls."""

    def __init__(self):
        self.calls = []

    def get_weather(self, city: City, celsius: bool) -> str:
        """Gives the weather in a city."""
        self.calls.append(Query(city=city, celsius=celsius))
        return FORECAST
