"""Run an agent with a tool against `coremill serve smollm2`: `python agent.py http://127.0.0.1:8000/v1`.

It needs `pip install openai-agents`.
"""

import sys

from agents import (
    Agent,
    ModelSettings,
    Runner,
    function_tool,
    set_default_openai_client,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK sends each run to OpenAI
set_default_openai_client(AsyncOpenAI(base_url=sys.argv[1], api_key="unused"), use_for_tracing=False)


@function_tool
def weather(city: str) -> str:
    """Get today's weather in a city."""
    forecast = {"Oslo": "rain, 9 degrees", "Rome": "sun, 24 degrees"}.get(city, "no forecast")
    return f"{city}: {forecast}"


# SmolLM2 was not trained for tools, so the call is forced, and its result is the answer.
# With a model that was, such as Qwen3, leave out the last two arguments.
agent = Agent(
    name="Forecaster",
    model="smollm2",
    tools=[weather],
    model_settings=ModelSettings(tool_choice="required"),
    tool_use_behavior="stop_on_first_tool",
)
print(Runner.run_sync(agent, "What is the weather in Rome?").final_output)
