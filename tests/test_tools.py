"""Tool calls and reasoning in each family's syntax, on a model that says what it is told to."""

import json

import jsonschema
import pytest
from conftest import NOTICES, Server, events, refusal
from scripted import ASSISTANT, END, FAMILIES, HERMES, template, token_id, write_model

CHAT = "/v1/chat/completions"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": WEATHER}]
OSLO, ROME = (("weather", {"city": city, "days": 2}) for city in ["Oslo", "Róme"])
# What each family that reasons writes before its answer, and before an answer in words.
THOUGHTS = {
    "hermes": ("<think>\nHm.\n</think>\n\n", ""),
    "mistral": ("[THINK]Hm.[/THINK]", ""),
    "gemma": ("<|channel>thought\nHm.\n<channel|>", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
HARD = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "day": {"type": "string", "format": "date"},
        "unit": {"enum": ["1", "c", 2, None]},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 9}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "node": {"$ref": "#/$defs/node"},
    },
    "required": ["text", "code", "unit", "count", "node"],
    "$defs": {
        "node": {
            "type": "object",
            "properties": {
                "a": {"const": "x"},
                "more": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
            },
            "required": ["more"],
            "additionalProperties": False,
        }
    },
}


def chat(server, text, **body):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    usual = {"messages": messages, "tools": TOOLS, "max_tokens": 400, "seed": 1}
    return server.post(CHAT, usual | body, stream=body.get("stream", False))


def summary(choice):
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return message.get("reasoning"), message["content"], calls, choice["finish_reason"]


def answer(server, text, **body):
    """The reasoning, content, calls and finish reason, which a stream must give too."""
    response = chat(server, text, **body)
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    message = {"content": None}
    for chunk in events(chat(server, text, stream=True, **body)):
        [streamed] = chunk["choices"]
        delta = streamed["delta"]
        for key in ["content", "reasoning", "reasoning_content"]:
            if delta.get(key) is not None:
                message[key] = (message.get(key) or "") + delta[key]
        for call in delta.get("tool_calls", []):
            calls = message.setdefault("tool_calls", [])
            if (index := call.pop("index")) == len(calls):
                calls.append(call)
            else:
                assert list(call) == ["function"] and list(call["function"]) == ["arguments"]
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
    assert choice["message"] == message | {"role": "assistant"}
    assert streamed["finish_reason"] == choice["finish_reason"]
    return summary(choice)


def prompt(server, messages, **body):
    response = server.post("/chat_tokenize", {"messages": messages, "tools": TOOLS} | body)
    assert response.status_code == 200, response.text
    return response.json()["templated_text"]


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name != "none"])
def family(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("model")
    says = FAMILIES[name].says
    thought, final = THOUGHTS.get(name, ("", ""))
    replies = {
        "one": says("Oslo"),
        "two": says("Oslo", "Róme"),
        "think": thought + says("Oslo"),
        "talk": thought + final + "It is <cold>.",
        "json": thought + final + '{"name": 1}',
    }
    with Server(*write_model(folder, FAMILIES[name].template, replies)) as server:
        yield name, server.ready(), folder


def test_calls_are_read_in_the_templates_syntax(family):
    name, server, _ = family
    thought = "Hm." if name in THOUGHTS else None
    assert answer(server, "two") == (None, None, [OSLO, ROME], "tool_calls")
    assert answer(server, "two", parallel_tool_calls=False)[2] == [OSLO]
    assert answer(server, "think") == (thought, None, [OSLO], "tool_calls")
    assert answer(server, "talk") == (thought, "It is <cold>.", [], "stop")
    assert answer(server, "talk", tools=None) == (thought, "It is <cold>.", [], "stop")
    [cut] = chat(server, "one", max_tokens=8).json()["choices"]
    _, content, calls, reason = summary(cut)
    assert FAMILIES[name].says("Oslo").startswith(content) and (calls, reason) == ([], "length")


def test_a_grammar_lets_the_model_reason_and_say_what_it_would(family):
    name, server, _ = family
    thought = "Hm." if name in THOUGHTS else None
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    for how in [{"tool_choice": "required"}, {"tools": strict}]:
        assert answer(server, "think", **how) == (thought, None, [OSLO], "tool_calls")
    assert answer(server, "talk", tools=strict) == (thought, "It is <cold>.", [], "stop")
    named = {"type": "function", "function": {"name": "weather"}}
    assert answer(server, "one", tool_choice=named)[2] == [OSLO]
    assert len(answer(server, "two", tool_choice=named)[2]) == 1
    as_json = {"response_format": {"type": "json_object"}}
    for tools in [None, TOOLS]:
        assert answer(server, "json", tools=tools, **as_json) == (
            thought,
            '{"name": 1}',
            [],
            "stop",
        )
    assert answer(server, "one", **as_json)[2] == [OSLO]


def check_forced_calls(server, folder):
    """The model has no reply to this, so it picks at random whatever the grammar allows."""
    tools = [{"name": "hard", "parameters": HARD, "strict": True}, {"name": "hard_too"}]
    endings = ["</think>", "[/THINK]", "<channel|>", "<|end|>", END]
    bias = {token_id(folder, ending): 6 for ending in endings}
    body = {"tools": tools, "tool_choice": "required", "n": 8, "logit_bias": bias}
    response = chat(server, "anything", **body, max_tokens=2000)
    assert response.status_code == 200, response.text
    names = set()
    for _, content, calls, reason in map(summary, response.json()["choices"]):
        assert (content, reason) == (None, "tool_calls")
        for name, arguments in calls:
            names.add(name)
            schema = HARD if name == "hard" else {"const": {}}
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    assert names == {"hard", "hard_too"}


def test_a_grammar_makes_any_arguments_valid(family):
    check_forced_calls(*family[1:])


def history(*cities):
    def call(city):
        arguments = json.dumps({"city": city, "days": 2})
        return {"id": f"call_{city}", "function": {"name": "weather", "arguments": arguments}}

    results = [
        {"role": "tool", "tool_call_id": f"call_{it}", "content": f"{it}: 5"} for it in cities
    ]
    calls = {"role": "assistant", "content": None, "tool_calls": list(map(call, cities))}
    return [{"role": "user", "content": "Hi"}, calls, *reversed(results)]


def test_earlier_calls_reach_the_prompt_as_the_model_writes_them(family):
    name, server, _ = family
    says = FAMILIES[name].says
    if name in ["llama", "gpt-oss"]:
        turns = [f"{says(it)}{END}tool: {it}: 5{END}{ASSISTANT}" for it in ["Oslo", "Róme"]]
    else:
        turns = [says("Oslo", "Róme"), f"{END}tool: Róme: 5{END}tool: Oslo: 5{END}{ASSISTANT}"]
    shown = f"user: Hi{END}{ASSISTANT}" + "".join(turns)
    text = prompt(server, history("Oslo", "Róme"))
    assert text.startswith(f"Tools: {json.dumps(TOOLS)}") and text.endswith(shown)
    assert prompt(server, history("Oslo", "Róme"), tool_choice="none") == shown


def test_a_template_with_no_tools_gets_tgis_method(serve, tmp_path):
    none = FAMILIES["none"]
    replies = {
        "call": none.says("Oslo"),
        "pass": '{"function": {"_name": "no_tool"}}',
        "Hi": "Hello.",
    }
    server = serve(*write_model(tmp_path, none.template, replies))
    assert answer(server, "Hi", tool_prompt="call") == (None, None, [OSLO], "tool_calls")
    assert answer(server, "Hi", tool_prompt="pass") == (None, "Hello.", [], "stop")
    plain = chat(server, "Hi", tools=None).json()["usage"]
    assert chat(server, "Hi", tool_prompt="pass").json()["usage"] == plain
    check_forced_calls(server, tmp_path)
    listed = json.dumps(TOOLS, separators=(",", ":"))
    assert prompt(server, history("Oslo", "Róme"), tool_prompt="Go", tool_choice="weather") == (
        f"user: Hi{END}{ASSISTANT}{none.says('Oslo')}\n{none.says('Róme')}{END}"
        f"user: Róme: 5\nOslo: 5\n---\n{listed}\nGo{END}{ASSISTANT}"
    )


def test_a_prompt_may_open_the_reasoning(serve, tmp_path):
    opening = "<think>{{ '</think>' if enable_thinking is false }}"
    replies = {f"Hi{END}{ASSISTANT}<think>": "So {x}</think>\n12", "<think></think>": "34"}
    server = serve(*write_model(tmp_path, template(HERMES, opening=opening), replies, ending=""))
    digits = {"tools": None, "guided_regex": "[0-9]{2}"}
    assert answer(server, "Hi", **digits) == ("So {x}", "12", [], "stop")
    assert answer(server, "Hi", **digits, include_reasoning=False) == (None, "12", [], "stop")
    assert answer(server, "Hi", **digits, reasoning_effort="none") == (None, "34", [], "stop")
    kept = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert answer(server, "Hi", **kept, max_tokens=1) == ("So {x", "", [], "length")
    # The containers' own routes give the text as transformers does, unless they are asked.
    inputs = [{"role": "user", "content": "Hi"}]
    assert server.answer("/generate", inputs) == {"generated_text": "So {x}</think>\n12"}
    apart = server.answer("/generate", inputs, include_reasoning=True)
    assert apart == {"generated_text": "12", "reasoning": "So {x}"}


@pytest.fixture(scope="module")
def as_tgi(tmp_path_factory):
    hermes = FAMILIES["hermes"]
    replies = {"two": hermes.says("Oslo", "Róme"), "bad": hermes.says("Oslo").replace("2", "?")}
    flags = write_model(tmp_path_factory.mktemp("model"), hermes.template, replies)
    with Server(*flags, "--compat", "tgi") as server:
        yield server.ready()


def test_tgis_shapes(as_tgi):
    tools = [{"type": "function", "function": {"name": "weather", "arguments": {}}}]
    [choice] = chat(as_tgi, "two", tools=tools).json()["choices"]
    function = {"description": None, "name": "weather", "arguments": json.dumps(OSLO[1])}
    assert choice["message"]["tool_calls"] == [
        {"id": "0", "type": "function", "function": function}
    ]
    assert choice["finish_reason"] == "stop"
    deltas = [it["choices"][0]["delta"] for it in events(chat(as_tgi, "two", stream=True))]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or []]
    assert len(calls) > 2 and all((it["id"], it["type"]) == ("0", "function") for it in calls)
    both = chat(as_tgi, "two", response_format={"type": "json_object"})
    assert "`response_format`" in refusal(both, 422) and both.json()["error_type"] == "tool_error"


def test_a_malformed_call_is_content_with_a_notice(as_tgi):
    response = chat(as_tgi, "bad")
    text = FAMILIES["hermes"].says("Oslo").replace("2", "?")
    assert summary(response.json()["choices"][0]) == (None, text, [], "stop")
    assert "malformed" in response.headers[NOTICES]
    deltas = [it["choices"][0]["delta"] for it in events(chat(as_tgi, "bad", stream=True))]
    assert "".join(delta.get("content") or "" for delta in deltas) == text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": {}}, "`tools` must be a list"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"function": {"name": "a b"}}]}, "`tools[0]` must have a `name`"),
        ({"tools": TOOLS * 2}, "`tools[1]` has the name of an earlier one"),
        ({"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": [{"name": f"a{n}"} for n in range(129)]}, "at most 128 items. Given: 129"),
        ({"tools": [{"name": "a", "description": "a" * 300_000}]}, "under 262144 bytes"),
        ({"tool_choice": "other"}, "`other`, which is not in `tools`"),
        ({"tool_choice": 3}, "`tool_choice` must be"),
        ({"tool_choice": "required", "tools": []}, "`tools` offers none"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}, "strict": True}]}, "not valid"),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "a `function` with a `name`"),
        ({"messages": history("Oslo")[:1] + [{"role": "assistant", "tool_calls": 3}]}, "a list"),
    ],
)
def test_refusals(as_tgi, body, words):
    assert words in refusal(chat(as_tgi, "two", **body), 422)
