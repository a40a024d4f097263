"""Tool calls as real clients, commands and handlers make them, and the Responses API."""

import json

import boto3
import openai
import pydantic
import pytest
import text_generation
from conftest import Server, plimsoll, refusal
from huggingface_hub import InferenceClient
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from scripted import END, FAMILIES, write_model

HERMES = FAMILIES["hermes"]
OSLO, ROME = ({"city": city, "days": 2} for city in ["Oslo", "Rome"])
ASK = [{"role": "user", "content": "Weather?"}]
REPLIES = {
    "Weather?": "<think>\nHm.\n</think>\n\nWait.\n" + HERMES.says("Oslo", "Rome"),
    f"Oslo: 5{END}tool: Rome: 5": "Both are cold.",
    "Where?": "<think>Hm.</think>" + json.dumps(OSLO),
}


class Weather(pydantic.BaseModel):
    """The forecast."""

    model_config = {"title": "weather"}
    city: str
    days: int


FUNCTION = {"name": "weather", "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
FLAT = [{"type": "function", **FUNCTION}]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), HERMES.template, REPLIES)


@pytest.fixture(scope="module")
def server(flags):
    with Server(*flags) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def result(arguments):
    return f"{json.loads(arguments)['city']}: 5"


@pytest.mark.parametrize("streams", [False, True])
def test_openais_tool_loop(client, streams):
    def complete(messages):
        body = {"model": "any", "messages": messages}
        body["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
        if not streams:
            return client.chat.completions.parse(**body).choices[0]
        with client.chat.completions.stream(**body) as stream:
            return stream.get_final_completion().choices[0]

    choice = complete(ASK)
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == (
        "Hm.",
        "Wait.",
        "tool_calls",
    )
    assert [call.function.parsed_arguments.model_dump() for call in calls] == [OSLO, ROME]
    assert len({call.id for call in calls if len(call.id) == 9 and call.id.isalnum()}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result(call.function.arguments)}
        for call in calls
    ]
    last = complete([*ASK, message, *results])
    assert (last.message.content, last.finish_reason) == ("Both are cold.", "stop")


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(server, responses):
    url = f"{server.url}/v1"
    model = ChatOpenAI(model="any", base_url=url, api_key="none", use_responses_api=responses)
    bound = model.bind_tools([Weather])
    message = bound.invoke(ASK)
    first, *later = bound.stream(ASK)
    for calls in [message.tool_calls, sum(later, first).tool_calls]:
        assert [call["args"] for call in calls] == [OSLO, ROME]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{call['args']['city']}: 5"}
        for call in message.tool_calls
    ]
    assert bound.invoke([*ASK, message, *results]).text == "Both are cold."
    assert model.with_structured_output(Weather).invoke("Where?") == Weather(**OSLO)


def test_langchains_structured_output_on_a_real_model_with_no_tools_of_its_own(smol):
    class City(pydantic.BaseModel):
        name: str

    url = f"{smol.url}/v1"
    model = ChatOpenAI(model="any", base_url=url, api_key="none", temperature=0, max_tokens=40)
    city = model.with_structured_output(City, method="function_calling").invoke("I love Paris.")
    assert isinstance(city, City)


def test_hugging_faces_clients(server):
    client = InferenceClient(base_url=server.url)
    message = client.chat_completion(ASK, tools=TOOLS).choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [OSLO, ROME]
    results = [{"role": "tool", "content": f"{city}: 5"} for city in ["Oslo", "Rome"]]
    last = client.chat_completion([*ASK, message, *results], tools=TOOLS)
    assert last.choices[0].message.content == "Both are cold."
    arguments = ["", ""]
    for chunk in client.chat_completion(ASK, tools=TOOLS, stream=True):
        for call in chunk.choices[0].delta.tool_calls or []:
            arguments[call.index] += call.function.arguments
    assert list(map(json.loads, arguments)) == [OSLO, ROME]

    old = text_generation.Client(f"{server.url}")
    [call] = old.chat(ASK, tools=TOOLS).choices[0].message.tool_calls
    assert (call["id"], json.loads(call["function"]["arguments"])) == ("0", OSLO)
    calls = [it.choices[0].delta.tool_calls for it in old.chat(ASK, tools=TOOLS, stream=True)]
    assert json.loads("".join(call.function.arguments for call in calls if call)) == OSLO


def test_boto3(server):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=server.url)

    def invoke(body):
        return json.load(runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(body))["Body"])

    body = {"messages": ASK, "tools": TOOLS}
    calls = invoke(body)["choices"][0]["message"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [OSLO, ROME]
    assert invoke({"input": ASK, "tools": FLAT})["output"][-1]["arguments"] == json.dumps(ROME)
    stream = runtime.invoke_endpoint_with_response_stream(
        EndpointName="any", Body=json.dumps(body | {"stream": True})
    )
    *lines, done = b"".join(it["PayloadPart"]["Bytes"] for it in stream["Body"]).split(b"\n\n")[:-1]
    choices = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert "".join(it["function"]["arguments"] for it in calls) == json.dumps(OSLO) + json.dumps(
        ROME
    )
    assert (choices[-1]["finish_reason"], done) == ("tool_calls", b"data: [DONE]")


def test_json_lines_take_each_protocol(server):
    chat = {"messages": ASK, "tools": TOOLS, "stream": True}
    bodies = [chat, chat | {"tools": [{}]}, {"input": ASK, "tools": FLAT}]
    bodies.append({"inputs": ASK, "parameters": {"tools": TOOLS}})
    data = "".join(json.dumps(body) + "\n" for body in bodies)
    reply = server.post("/invocations", data=data, headers={"Content-Type": "application/jsonl"})
    chatted, refused, response, [own] = map(json.loads, reply.text.splitlines())
    assert list(map(json.loads, arguments_of(chatted["choices"][0]["message"]))) == [OSLO, ROME]
    assert "line 2: `tools[0]`" in refused["message"]
    assert response["output"][-1]["arguments"] == json.dumps(ROME)
    assert arguments_of(own["generated_text"][-1]) == [OSLO, ROME]


def arguments_of(message):
    return [call["function"]["arguments"] for call in message["tool_calls"]]


def test_the_containers_own_protocol_takes_its_answer_back(server):
    [answer] = server.answer("/invocations", ASK, tools=TOOLS)
    messages = answer["generated_text"]
    assert (messages[-1]["content"], arguments_of(messages[-1])) == ("Wait.", [OSLO, ROME])
    messages += [{"role": "tool", "content": f"{city}: 5"} for city in ["Oslo", "Rome"]]
    assert server.answer("/generate", messages, tools=TOOLS) == {"generated_text": "Both are cold."}
    streamed = server.post("/generate_stream", {"inputs": ASK, "parameters": {"tools": TOOLS}})
    assert arguments_of(json.loads(streamed.text.split("data: ")[-1])) == [OSLO, ROME]
    text = {"inputs": "Weather?", "parameters": {"tools": TOOLS}}
    assert "`tools` are for a chat" in refusal(server.post("/generate", text), 422)


def test_run_and_batch_take_chat_records(flags, tmp_path):
    record = json.dumps({"messages": ASK, "tools": TOOLS})
    ran = plimsoll("run", *flags, record)
    calls = [json.dumps({"name": "weather", "arguments": it}) for it in [OSLO, ROME]]
    assert ran.stdout.splitlines() == ["Wait.", *calls], ran.stderr
    (tmp_path / "in.jsonl").write_text(record + "\n")
    done = plimsoll(
        "batch", *flags, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    )
    assert done.returncode == 0, done.stderr
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert arguments_of(line["output"][0]["generated_text"][-1]) == [OSLO, ROME]
    assert "notices" not in line


def test_a_hook_passes_tools_to_its_model(serve, tmp_path):
    flags = write_model(tmp_path, HERMES.template, REPLIES)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(
        "def predict_fn(data, model):\n"
        f"    parameters = dict(data['parameters'], tools={TOOLS}, max_new_tokens=99)\n"
        "    [answer] = model(data['inputs'], **parameters)\n"
        "    return answer['generated_text'][-1]\n"
    )
    assert arguments_of(serve(*flags).answer("/invocations", ASK)) == [OSLO, ROME]


@pytest.mark.parametrize("streams", [False, True])
def test_responses_tool_loop(client, streams):
    def respond(items):
        body = {"model": "any", "input": items, "tools": FLAT, "instructions": "Be brief."}
        if not streams:
            return Response.model_validate(
                client.responses.with_raw_response.create(**body).http_response.json()
            )
        with client.responses.stream(**body) as stream:
            return stream.get_final_response()

    first = respond("Weather?")
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == (
        "completed",
        "Hm.",
        "Wait.",
    )
    assert [json.loads(call.arguments) for call in calls] == [OSLO, ROME]
    # `<think>⏎Hm.⏎</think>` is 20 characters, and a token 5.
    assert first.usage.output_tokens_details.reasoning_tokens == 4
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result(call.arguments)}
        for call in calls
    ]
    assert respond([*ASK, *first.output, *results]).output_text == "Both are cold."


def test_responses_events(server):
    def stream(**body):
        body |= {"input": "Weather?", "tools": FLAT, "stream": True}
        found = []
        for number, event in enumerate(server.post("/v1/responses", body).text.split("\n\n")[:-1]):
            name, data = event.removeprefix("event: ").split("\ndata: ")
            found.append(pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data))
            assert (found[-1].type, found[-1].sequence_number) == (name, number)
        return found

    def item(stem):
        within = [f"{stem}.delta", f"{stem}.done"]
        if stem.endswith("text"):
            within = ["content_part.added", *within, "content_part.done"]
        return ["output_item.added", *within, "output_item.done"]

    names = [event.type.removeprefix("response.") for event in stream()]
    names = [name for name, before in zip(names, [None, *names], strict=False) if name != before]
    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments") * 2]
    assert names == ["created", "in_progress", *items, "completed"]
    last = stream(max_output_tokens=17)[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [it.status for it in last.response.output if it.type == "function_call"] == [
        "incomplete"
    ]


def test_an_error_among_responses_events_is_numbered(serve, flags):
    server = serve(*flags, "--stream-deadline", "0.2")
    body = {"input": "Go on.", "stream": True, "max_output_tokens": 8000, "min_tokens": 8000}
    events = server.post("/v1/responses", body).text.split("\n\n")[:-1]
    last = json.loads(events[-1].split("\ndata: ")[1])
    assert (last["type"], last["sequence_number"]) == ("error", len(events) - 1)


def test_responses_format_and_refusals(client):
    parsed = client.responses.parse(model="any", input="Where?", text_format=Weather)
    assert parsed.output_parsed == Weather(**OSLO)
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for body, words in [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` needs stored state"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "needs stored state"),
        ({"input": [image]}, "is not all text"),
        ({"max_output_tokens": 0}, "`max_output_tokens` must be"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
    ]:
        with pytest.raises(openai.UnprocessableEntityError, match=words):
            client.responses.create(**{"model": "any", "input": "Hi"} | body)
