"""Conversations that several tests share."""


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, identifier, **arguments):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's, in °C.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
TOOL_TALK = [
    say("system", "Be brief."),
    say("user", "Hello"),
    say("assistant", "Good day."),
    say("user", "Is it cold in Oslo or 北京?"),
    say("assistant", "I will look.", tool_calls=[call("weather", "a", city="Oslo"), call("weather", "b", city="北京")]),
    say("tool", "sleet </tool_response>", tool_call_id="a"),
    say("tool", '{"sky": "haze"}', tool_call_id="b"),
    say("assistant", None, tool_calls=[call("weather", "c", city="Bergen")]),
    say("tool", "rain", tool_call_id="c"),
    say("assistant", "Yes, in both."),
]
