"""/ui and `plan --html` in a real browser. Each test leaves a screenshot in its tmp_path."""

import json
import shutil

import pytest
from browser import CHROMIUM, Browser
from conftest import ENDLESS, ROOT, TEA, TEA_ANSWER, TINY, plimsoll, wait_for

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

CONFIGS = ROOT / "tests/fixtures/configs"
# For each bar, the widths of its parts and the place of its line, as shares of its own width.
MEASURE = """[...document.querySelectorAll('.hold')].map((hold) => {
    const box = hold.getBoundingClientRect();
    const width = (part) => [part.className, part.getBoundingClientRect().width / box.width];
    const line = hold.querySelector('.line').getBoundingClientRect();
    const parts = Object.fromEntries([...hold.querySelectorAll('i:not(.over)')].map(width));
    return {...parts, line: (line.left + line.width / 2 - box.left) / box.width};
})"""


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


def assert_drawn_to_scale(browser, plan):
    for drawn, memory in zip(browser.run(MEASURE), [*plan["devices"], plan["host"]], strict=True):
        whole = max(memory["capacity_bytes"], memory["planned_bytes"])
        sizes = memory["parts"] | {"line": memory["capacity_bytes"]}
        expected = {name: size / whole for name, size in sizes.items() if size}
        assert drawn == pytest.approx(expected, abs=0.005)
    assert browser.run("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    ("model", "instance", "width", "words"),
    [
        ("llama-2-13b", "ml.g5.4xlarge", 1000, ["Does not fit", "short", "--quantize int8"]),
        ("falcon-40b", "ml.g5.12xlarge", 1000, ["Fits", "tensor parallel over 4 GPUs", "2,048"]),
        ("flan-ul2", "ml.g5.xlarge", 360, ["Does not fit", "--instance"]),
    ],
)
def test_the_picture_of_a_plan(browser, tmp_path, model, instance, width, words):
    page = tmp_path / "plan.html"
    flags = ["--instance", instance, "--json", "--html", page]
    plan = json.loads(plimsoll("plan", "--model", CONFIGS / model, *flags).stdout)
    browser.open(page.as_uri(), width)
    browser.screenshot(tmp_path / "page.png")
    assert all(word in browser.text("body") for word in words), browser.text("body")
    assert_drawn_to_scale(browser, plan)
    assert {url for url in browser.requests if not url.startswith("data:")} == {page.as_uri()}


def test_a_models_name_stays_text(browser, tmp_path):
    name = "<img src=x onerror='document.title=1'>&amp;"
    model = shutil.copytree(TINY, tmp_path / name)
    assert plimsoll("plan", "--model", model, "--html", tmp_path / "plan.html").returncode == 0
    browser.open((tmp_path / "plan.html").as_uri())
    assert browser.text("h1") == str(model) and browser.run("document.images.length") == 0


def generate(browser, prompt):
    browser.fill("#prompt", prompt)
    browser.click("#send")
    wait_for(lambda: browser.text("#send") == "Generate")
    return browser.text("#answer")


def test_ui_shows_the_load_and_answers_a_prompt(browser, t5, tmp_path):
    browser.open(f"{t5.url}/ui")
    wait_for(lambda: browser.text("#verdict") == "Serving")
    assert_drawn_to_scale(browser, t5.get("/info").json()["plan"])
    assert generate(browser, TEA) == TEA_ANSWER

    with t5.begin("/invocations", ENDLESS), t5.begin("/invocations", ENDLESS):
        wait_for(lambda: browser.text("#running") == "2")
        wait_for(lambda: browser.text("#speed") != "0" and browser.text("#cache") != "0%")
        browser.screenshot(tmp_path / "page.png")
    wait_for(lambda: [browser.text(f"#{id}") for id in ["running", "speed"]] == ["0", "0"])

    assert "tokens" in generate(browser, "too long " * 3000)
    assert browser.run("document.querySelector('#answer').className") == "bad"
    assert not browser.errors
    assert all(url.startswith((t5.url, "data:")) for url in browser.requests)


def test_ui_shows_one_of_several_models(browser, serve, tmp_path):
    file = tmp_path / "models.toml"
    file.write_text(f'[a]\nmodel = "{TINY}"\n["org/b"]\nmodel = "{TINY}"')
    server = serve("--models", file)
    browser.open(f"{server.url}/ui?model=org/b")
    wait_for(lambda: browser.text("#verdict") == "Serving")
    generate(browser, "a")
    assert browser.text("h1") == "org/b" and not browser.errors
    wait_for(lambda: server.metric('tgi_request_success{model="org/b"}') == 1)


def test_ui_asks_for_the_key_and_notices_a_server_that_is_gone(browser, serve):
    server = serve("--model", TINY, API_KEY="open-sesame")
    assert "open-sesame" not in server.get("/ui").text
    browser.open(f"{server.url}/ui")
    browser.fill("#key", "wrong")
    generate(browser, "a")
    assert browser.run("document.querySelector('#answer').className") == "bad"
    browser.fill("#key", "open-sesame")
    generate(browser, "a")
    assert "tokens in" in browser.text("#timing")
    server.process.kill()
    wait_for(lambda: browser.text("#verdict") == "Unreachable")
