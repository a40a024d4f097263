"""Real clients against the real binary, with only their address changed."""

import json
import os

import boto3
import openai
import pytest
import text_generation
from botocore.config import Config
from conftest import (
    BART,
    CASES,
    COWS,
    COWS_ANSWER,
    ERROR_KEYS,
    OCEAN,
    OCEAN_ANSWER,
    SMOL,
    TEA,
    TEA_ANSWER,
    shared,
)
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

FRANCE = CASES["chat-user"]["request"]["inputs"]
PARIS = CASES["chat-user"]["response"][0]["generated_text"][-1]["content"]


def runtime(server):
    config = Config(read_timeout=300)
    return boto3.client("sagemaker-runtime", endpoint_url=server.url, config=config)


def streamed_text(parts):
    lines = b"".join(parts).splitlines()
    return "".join(json.loads(line[5:])["token"]["text"] for line in lines if line)


class TestBoto3:
    @pytest.mark.parametrize("options", [{}, {"ContentType": "application/json"}])
    def test_invoke(self, t5, options):
        body = json.dumps({"inputs": TEA})
        reply = runtime(t5).invoke_endpoint(EndpointName="any", Body=body, **options)
        assert json.load(reply["Body"]) == [{"generated_text": TEA_ANSWER}]
        assert reply["ContentType"] == "application/json"
        assert reply["ResponseMetadata"]["RequestId"] in t5.log
        assert "CustomAttributes" not in reply

    def test_notices_arrive_as_custom_attributes(self, t5):
        body = json.dumps({"inputs": TEA, "max_new_tokens": 1})
        reply = runtime(t5).invoke_endpoint(EndpointName="any", Body=body, CustomAttributes="a=b")
        assert "max_new_tokens" in reply["CustomAttributes"]

    def test_stream(self, smol):
        body = json.dumps({"inputs": OCEAN, "parameters": {"max_new_tokens": 14}, "stream": True})
        reply = runtime(smol).invoke_endpoint_with_response_stream(EndpointName="any", Body=body)
        parts = [event["PayloadPart"]["Bytes"] for event in reply["Body"]]
        assert reply["ContentType"] == "text/event-stream"
        assert (len(parts), streamed_text(parts)) == (14, OCEAN_ANSWER)

    def test_a_whole_answer_through_the_streaming_call(self, t5):
        reply = runtime(t5).invoke_endpoint_with_response_stream(
            EndpointName="any", Body=TEA, ContentType="text/plain", Accept="text/plain"
        )
        assert [event["PayloadPart"]["Bytes"] for event in reply["Body"]] == [TEA_ANSWER.encode()]

    @pytest.mark.parametrize("call", ["invoke_endpoint", "invoke_endpoint_with_response_stream"])
    def test_a_refusal_is_a_model_error(self, t5, call):
        client = runtime(t5)
        body = json.dumps({"inputs": TEA, "parameters": {"max_tokens": 5}, "stream": True})
        with pytest.raises(client.exceptions.ModelError, match="client error .400.") as caught:
            getattr(client, call)(EndpointName="any", Body=body)
        assert caught.value.response["OriginalStatusCode"] == 400
        original = json.loads(caught.value.response["OriginalMessage"])
        assert set(original) == ERROR_KEYS and "max_new_tokens" in original["message"]

    def test_what_needs_the_real_service_says_so(self, t5):
        client = runtime(t5)
        with pytest.raises(client.exceptions.ValidationError, match="multi-model"):
            client.invoke_endpoint(EndpointName="any", Body="{}", TargetModel="other.tar.gz")
        with pytest.raises(client.exceptions.ValidationError, match="InvokeEndpointAsync"):
            client.invoke_endpoint_async(EndpointName="any", InputLocation="s3://bucket/key")


class TestSageMakerSdk:
    @pytest.fixture
    def predictor(self, tmp_path, monkeypatch):
        defaults = tmp_path / "config.yaml"
        opt_out = {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}
        defaults.write_text(json.dumps({"SchemaVersion": "1.0", "SageMaker": opt_out}))
        for scope in ["ADMIN", "USER"]:
            monkeypatch.setenv(f"SAGEMAKER_{scope}_CONFIG_OVERRIDE", os.fspath(defaults))

        def connect(server):
            # No client that the SDK makes for itself may leave this machine either.
            monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
            from sagemaker import Session
            from sagemaker.huggingface import HuggingFacePredictor

            return HuggingFacePredictor("any", Session(sagemaker_runtime_client=runtime(server)))

        return connect

    def test_predict(self, t5, predictor):
        case = CASES["forum-parameters-flan"]
        assert predictor(t5).predict(case["request"]) == case["response"]

    def test_predict_stream(self, smol, predictor):
        from sagemaker.iterators import ByteIterator

        body = {"inputs": OCEAN, "parameters": {"max_new_tokens": 14}, "stream": True}
        parts = predictor(smol).predict_stream(body, iterator=ByteIterator)
        assert streamed_text(parts) == OCEAN_ANSWER


@pytest.fixture(scope="module")
def t5_small():
    flags = ["--task", "summarization", "--max-input-tokens", 512]
    yield from shared("--model", "google-t5/t5-small", *flags)


@pytest.fixture(
    params=[
        ("t5_small", "cleanup-t5-false"),
        pytest.param(("bart", "repetition-bart-greedy"), marks=pytest.mark.full),
    ],
    ids=["t5", "bart"],
)
def summarizer(request):
    """A server, and a case that the reference has answered on its model."""
    server, case = request.param
    return request.getfixturevalue(server), CASES[case]


def test_langchain_summarizes_a_long_text_by_map_reduce(summarizer):
    from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler, SagemakerEndpoint
    from langchain_classic.chains.summarize import load_summarize_chain
    from langchain_core.documents import Document
    from langchain_core.prompts import PromptTemplate

    server, case = summarizer
    limit = 1024 if case["model"] == BART else 512
    prompts, summaries = [], []

    class Handler(LLMContentHandler):
        content_type = accepts = "application/json"

        def transform_input(self, prompt, model_kwargs):
            prompts.append(prompt)
            return json.dumps({"inputs": prompt, "parameters": model_kwargs}).encode()

        def transform_output(self, output):
            summaries.append(json.load(output)[0]["summary_text"])
            return summaries[-1]

    def chain(**parameters):
        llm = SagemakerEndpoint(
            endpoint_name="any",
            client=runtime(server),
            content_handler=Handler(),
            model_kwargs=case["request"]["parameters"] | parameters,
            custom_get_token_ids=lambda text: [0] * len(text.split()),
        )
        bare = PromptTemplate.from_template("{text}")
        return load_summarize_chain(llm, chain_type="map_reduce", map_prompt=bare)

    names = ["truncation-bart-true", case["id"]]
    documents = [Document(CASES[name]["request"]["inputs"]) for name in names]
    # The first piece is too long for the model, and is refused without harm to the next call.
    with pytest.raises(Exception, match=f"{limit} tokens"):
        chain().invoke(documents)
    summary = chain(truncation=True).invoke(documents)["output_text"]
    assert len(summaries) == 3 and all(piece in prompts[-1] for piece in summaries[:2])
    assert summaries[1] == case["response"][0]["summary_text"]
    assert summary == summaries[-1] and "boat" in summary


class TestHuggingFaceHub:
    def test_text_generation(self, smol):
        generate = InferenceClient(smol.url).text_generation
        options = {"max_new_tokens": 14, "return_full_text": False}
        assert generate(OCEAN, **options) == OCEAN_ANSWER
        assert "".join(generate(OCEAN, stream=True, **options)) == OCEAN_ANSWER
        details = generate(OCEAN, details=True, **options).details
        assert [[token.id for token in details.tokens]] == CASES["fulltext-smol-false"]["token_ids"]

    def test_summarization(self, summarizer):
        server, case = summarizer
        summary = InferenceClient(server.url).summarization(
            case["request"]["inputs"],
            truncation="longest_first",
            generate_parameters=case["request"]["parameters"],
        )
        assert summary.summary_text == case["response"][0]["summary_text"]

    def test_chat(self, smol):
        chat = InferenceClient(smol.url).chat_completion
        assert chat(FRANCE, temperature=0).choices[0].message.content == PARIS
        chunks = chat(FRANCE, temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == PARIS

    @pytest.mark.parametrize("server", ["t5", "smol"])
    def test_a_refusal_keeps_its_message_in_both_dialects(self, server, request):
        client = InferenceClient(request.getfixturevalue(server).url)
        with pytest.raises(ValidationError, match="`repetition_penalty` must be strictly positive"):
            client.text_generation(COWS, repetition_penalty=-1.0)


class TestTextGeneration:
    def test_generate(self, t5):
        reply = text_generation.Client(t5.url, timeout=300).generate(COWS)
        assert (reply.generated_text, reply.details.finish_reason) == (COWS_ANSWER, "eos_token")

    def test_generate_stream(self, smol):
        client = text_generation.Client(smol.url, timeout=300)
        replies = list(client.generate_stream(OCEAN, max_new_tokens=14))
        assert "".join(reply.token.text for reply in replies) == OCEAN_ANSWER
        assert replies[-1].generated_text == OCEAN_ANSWER
        assert replies[-1].details.finish_reason == "length"

    def test_refusals(self, smol):
        client = text_generation.Client(smol.url, timeout=300)
        with pytest.raises(text_generation.errors.ValidationError, match="must be <= 8192"):
            client.generate(OCEAN, max_new_tokens=9000)
        with pytest.raises(text_generation.errors.ValidationError, match="must be <= 8192"):
            list(client.generate_stream(OCEAN, max_new_tokens=9000))


class TestOpenAi:
    @pytest.fixture
    def client(self, smol):
        return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)

    def test_models(self, client):
        assert [model.id for model in client.models.list()] == [SMOL]
        assert client.models.retrieve(SMOL).id == SMOL

    def test_chat(self, client):
        reply = client.chat.completions.create(
            model="any", messages=FRANCE, temperature=0, top_p=1, presence_penalty=0
        )
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (PARIS, "stop")
        assert reply.usage.completion_tokens == len(CASES["chat-user"]["token_ids"][0])
        assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens

    def test_a_streamed_chat_adds_up_to_the_whole(self, client):
        options = {"temperature": 0, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="any", messages=FRANCE, **options) as stream:
            reply = stream.get_final_completion()
        message = reply.choices[0].message
        assert (message.role, message.content) == ("assistant", PARIS)
        assert reply.usage.completion_tokens == len(CASES["chat-user"]["token_ids"][0])

    def test_completions(self, client):
        options = {"model": "any", "prompt": [OCEAN, OCEAN], "temperature": 0, "max_tokens": 14}
        choices = client.completions.create(**options).choices
        assert [(choice.index, choice.text) for choice in choices] == [
            *enumerate([OCEAN_ANSWER] * 2)
        ]
        assert choices[0].finish_reason == "length"
        texts = ["", ""]
        for chunk in client.completions.create(stream=True, echo=True, **options):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [OCEAN + OCEAN_ANSWER] * 2

    def test_structured_output(self, client):
        from pydantic import BaseModel

        class Verdict(BaseModel):
            in_europe: bool

        reply = client.chat.completions.parse(
            model="any", messages=FRANCE, temperature=0, max_tokens=40, response_format=Verdict
        )
        assert isinstance(reply.choices[0].message.parsed, Verdict)

    def test_a_refusal_keeps_its_message(self, client):
        tools = [{"type": "function", "function": {"name": "look up"}}]
        with pytest.raises(openai.UnprocessableEntityError, match="`tools.0.` must have a `name`"):
            client.chat.completions.create(model="any", messages=FRANCE, tools=tools)
        with pytest.raises(openai.NotFoundError, match="/v1/models lists") as caught:
            client.models.retrieve("other")
        assert caught.value.type == "not_found"
