"""What a web page of another site can do to a server: by default, nothing."""

import pytest
import requests
from conftest import TINY, refusal, shared

BODY = '{"inputs": "a", "parameters": {"max_new_tokens": 1}}'


@pytest.fixture(scope="module")
def listing():
    allowed = {"CORS_ALLOW_ORIGIN": "https://a.example,https://b.example"}
    yield from shared("--model", TINY, "--allow-host", "api.example", **allowed)


def post(server, path="/generate", **headers):
    return server.post(path, data=BODY, headers={"Content-Type": "text/plain"} | headers)


def preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "content-type,authorization"
    return requests.options(server.url + "/generate", headers=headers, timeout=60)


@pytest.mark.parametrize("origin", ["https://a.example", "http://127.0.0.1:1", "null"])
def test_a_foreign_page_is_refused_on_every_route(t5, origin):
    paths = ["/invocations", "/v1/completions", "/models", "/endpoints/any/invocations"]
    replies = [post(t5, path, Origin=origin) for path in paths]
    for reply in *replies, preflight(t5, origin), t5.get("/info", headers={"Origin": origin}):
        assert "--cors-allow-origin" in refusal(reply, 403)
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_the_servers_own_pages_and_other_programs_are_answered(t5):
    proxied = {"Origin": "https://api.example", "X-Forwarded-Host": "api.example"}
    for reply in post(t5), post(t5, Origin=t5.url), post(t5, **proxied):
        assert reply.status_code == 200 and "Access-Control-Allow-Origin" not in reply.headers


def test_listed_origins_get_cors(listing):
    allowed = preflight(listing, "https://b.example").headers
    assert allowed["Access-Control-Allow-Origin"] == "https://b.example"
    assert "authorization" in allowed["Access-Control-Allow-Headers"]
    assert post(listing, Origin="https://a.example").status_code == 200
    refusal(post(listing, Origin="https://c.example"), 403)


def test_a_star_allows_every_origin(serve):
    reply = post(serve("--model", TINY, CORS_ALLOW_ORIGIN="*"), Origin="https://c.example")
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, "*")


def test_a_name_that_was_pointed_at_loopback_reaches_only_the_health_checks(listing):
    rebound = {"Host": "c.example:8080", "Origin": "http://c.example:8080"}
    assert "--allow-host" in refusal(post(listing, **rebound), 403)
    refusal(listing.get("/info", headers={"Host": "c.example"}), 403)
    for path in "/ping", "/health", "/":
        assert listing.get(path, headers={"Host": "c.example"}).status_code == 200
    for host in "localhost:8080", "api.example", "plimsoll.prod.svc.cluster.local":
        assert post(listing, Host=host).status_code == 200
