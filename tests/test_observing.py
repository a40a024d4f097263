"""The log, metrics and traces."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from conftest import NOTICES, TINY, plimsoll, wait_for
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

PROMPT = "my private words"
THREE_TOKENS = {"inputs": PROMPT, "parameters": {"min_new_tokens": 3, "max_new_tokens": 3}}


def test_each_request_has_a_line_without_its_text(serve):
    server = serve("--model", TINY, JSON_OUTPUT="true", LOG_LEVEL="trace")
    whole = server.post("/generate", THREE_TOKENS)
    server.post("/generate_stream", THREE_TOKENS)
    server.post("/generate", {"inputs": PROMPT * 200})
    server.post("/v1/chat/completions", {"messages": [PROMPT]})
    server.send(PROMPT, "application/json")
    server.post("/generate", {"inputs": "a", "parameters": {"prefix": [PROMPT]}})
    regex = {"type": "regex", "value": f"({PROMPT}"}
    refused = server.post("/generate", {"inputs": "a", "parameters": {"grammar": regex}})
    noticed = server.post("/generate", {"inputs": "a", "parameters": {PROMPT: 1, "max_length": 4}})
    server.send("a", "text/private")
    assert "private" in refused.text and "private" in noticed.headers[NOTICES]
    wait_for(lambda: server.metric("tgi_request_count") == 9)
    entries = [json.loads(line) for line in server.log.splitlines()]
    lines = [entry for entry in entries if entry["target"] == "request"]
    assert [(line["route"], line["status"], line["outcome"]) for line in lines] == [
        ("/generate", 200, "ok"),
        ("/generate_stream", 200, "ok"),
        ("/generate", 422, "validation"),
        ("/v1/chat/completions", 422, "validation"),
        ("/invocations", 400, "validation"),
        ("/generate", 422, "validation"),
        ("/generate", 422, "validation"),
        ("/generate", 200, "ok"),
        ("/invocations", 415, "validation"),
    ]
    assert lines[6]["problem"] == "grammar is not valid"
    first = lines[0]
    assert (first["id"], first["response_bytes"]) == (
        whole.headers["x-request-id"],
        len(whole.content),
    )
    assert first["generated_tokens"] == lines[1]["generated_tokens"] == 3
    assert all(line["response_bytes"] > 0 for line in lines)
    assert first["total_ms"] >= first["inference_ms"] > 0
    assert "private" not in server.log


def test_metrics_have_tgis_names(serve):
    server = serve("--model", TINY)
    steps = server.metric('tgi_batch_inference_count{method="decode"}')
    server.post("/generate", THREE_TOKENS)
    server.post("/generate", {"inputs": ""})
    families = {one.name for one in text_string_to_metric_families(server.get("/metrics").text)}
    assert {"tgi_queue_size", "tgi_batch_next_size", "tgi_request_queue_duration"} <= families
    expected = {
        "tgi_request_count": 2,
        "tgi_request_success": 1,
        'tgi_request_failure{err="validation"}': 1,
        'tgi_request_failure{err="overloaded"}': 0,
        "tgi_request_generated_tokens_sum": 3,
        'tgi_request_duration_bucket{le="+Inf"}': 1,
    }
    assert {name: server.metric(name) for name in expected} == expected
    wait_for(lambda: server.metric('tgi_batch_inference_count{method="decode"}') >= steps + 2)


Request = trace_service_pb2.ExportTraceServiceRequest
Reply = trace_service_pb2.ExportTraceServiceResponse
PROTOCOL, TRACES_PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@contextmanager
def over_http(reply=lambda: Reply()):
    """The address of a collector, and the list of what it receives."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces" and self.headers["Content-Type"].endswith("/x-protobuf"):
                received.append(Request.FromString(body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply().SerializeToString())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


@contextmanager
def over_grpc(reply=lambda context: Reply()):
    received = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, message, context):
            received.append(message)
            return reply(context)

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", received
    finally:
        server.stop(None)


def fail_in_trailers(context):
    context.send_initial_metadata([("begun", "yes")])
    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many")


def reject(*_):
    return Reply(partial_success={"rejected_spans": 1, "error_message": "too old"})


@pytest.mark.parametrize(
    ("collector", "variables", "words"),
    [
        (lambda: over_grpc(fail_in_trailers), {}, "gRPC status is 8: too many"),
        (lambda: over_grpc(reject), {}, 'rejected 1 of them: "too old"'),
        (lambda: over_http(reject), {PROTOCOL: "http/protobuf"}, "rejected 1 of them"),
        (over_http, {}, f"set {PROTOCOL}=http/protobuf"),
        (over_grpc, {PROTOCOL: "http/protobuf"}, f"set {PROTOCOL}=grpc"),
    ],
)
def test_the_log_says_why_spans_are_lost(serve, collector, variables, words):
    with collector() as (address, _):
        server = serve("--model", TINY, OTLP_ENDPOINT=f"http://me:hush@{address}", **variables)
        server.post("/generate", THREE_TOKENS)
        wait_for(lambda: "traces are being dropped" in server.log)
    assert words in server.log and "hush" not in server.log


def test_an_unknown_protocol_is_refused_only_if_it_would_be_used():
    check = ["check", "--model", TINY]
    assert plimsoll(*check, **{PROTOCOL: "http/json"}).returncode == 0
    result = plimsoll("serve", *check[1:], OTLP_ENDPOINT="127.0.0.1:1", **{PROTOCOL: "http/json"})
    assert result.returncode == 2 and f"{PROTOCOL} cannot be `http/json`" in result.stderr


@pytest.fixture(
    params=[(over_grpc, {}), (over_http, {PROTOCOL: "grpc", TRACES_PROTOCOL: "http/protobuf"})]
)
def collector(request):
    start, variables = request.param
    with start() as (address, received):
        yield variables | {"OTLP_ENDPOINT": address}, received


def test_a_span_joins_the_callers_trace(serve, collector):
    variables, received = collector
    server = serve("--model", TINY, OTLP_SERVICE_NAME="summaries", **variables)
    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    server.post("/generate", THREE_TOKENS, headers={"traceparent": f"00-{trace}-{parent}-01"})
    [resource] = wait_for(lambda: received)[0].resource_spans
    assert resource.resource.attributes[0].value.string_value == "summaries"
    [span] = resource.scope_spans[0].spans
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "POST /generate",
        trace,
        parent,
    )
    assert span.start_time_unix_nano < span.end_time_unix_nano
    attributes = {attribute.key: attribute.value for attribute in span.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 3
    assert "private" not in str(received)
