"""`plan --html`, /ui and /docs in a real browser, on tiny checkpoints."""

import ast
import base64
import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from urllib.parse import quote

import numpy
import pytest
from adapting import ADAPTERS
from browser import CHROMIUM, Browser
from conftest import ROOT, TINY, TINY_T5, Server, environment, plimsoll, wait_for
from handlers import OWN_MODEL, RESNET, STAND_IN, configured, model_with

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

FIXTURES = ROOT / "tests/fixtures"
CONFIGS = FIXTURES / "configs"
HEADS = ROOT / "crates/tasks/tests/fixtures/4"
BOAT, SPEECH = FIXTURES / "files/boat.png", FIXTURES / "files/tea.wav"
KEY = "open-sesame"
# It would run as HTML, in a shell, or out of a Python string.
HOSTILE = "<img src=x onerror=f()>'\"$(false)`\\"
# The name, the checkpoint and the task of each model of the shared server.
MODELS = {
    "text": (TINY_T5, "text2text-generation"),
    "org/chat": (TINY, None),
    "conversation": (TINY, "conversational"),
    "classes": (HEADS / "bert-nli", None),
    "zero-shot": (HEADS / "bert-nli", "zero-shot-classification"),
    "entities": (HEADS / "bert-ner", None),
    "questions": (FIXTURES / "tasks/bert-qa", None),
    "masks": (HEADS / "roberta-mlm", None),
    "features": (FIXTURES / "tasks/bert", "feature-extraction"),
    "embeddings": (FIXTURES / "tasks/bert", "sentence-embeddings"),
    "similarity": (FIXTURES / "tasks/bert", "sentence-similarity"),
    "sparse": (FIXTURES / "recorded/splade-5", "sparse-embeddings"),
    "ranks": (FIXTURES / "tasks/bert-ranker", "sentence-ranking"),
    "speech": (FIXTURES / "recorded/whisper-4", None),
    "images": (FIXTURES / "recorded/vit-4", None),
    "image-features": (FIXTURES / "recorded/vit-features-4", None),
    "captions": (FIXTURES / "recorded/clip-4", None),
}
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
    assert all(word in browser.text("body") for word in words), browser.text("body")
    assert_drawn_to_scale(browser, plan)
    assert {url for url in browser.requests if not url.startswith("data:")} == {page.as_uri()}


def test_a_plans_page_is_plain_to_a_newcomer(browser, tmp_path):
    def page(model, *flags):
        (tmp_path / "plan.html").unlink(missing_ok=True)
        plimsoll("plan", "--model", CONFIGS / model, *flags, "--html", tmp_path / "plan.html")
        browser.open((tmp_path / "plan.html").as_uri())
        return browser.text("body")

    roomy = page("flan-t5-xl", "--instance", "ml.g5.xlarge")
    sizes = re.search(r"([\d.]+) GiB of 22.2 GiB, and ([\d.]+) GiB of the rest as cache", roomy)
    assert float(sizes[1]) < 15 and float(sizes[1]) + float(sizes[2]) == pytest.approx(
        22.2, abs=0.2
    )
    assert "request handling" in roomy and not re.search(r"\bedge\b(?!-memory)", roomy)
    short = page("falcon-40b", "--gpu-memory", "22.2GiB")
    assert "--instance" in short and "--num-shard" in short and not re.search(r"\d{7}", short)
    retired = page("falcon-7b", "--instance", "ml.p3.2xlarge", "--device", "cpu")
    assert "about $3.83 an hour when it was last on the price list" in retired
    assert "most tokens in all running requests" in page("falcon-7b", "--instance", "all")


def test_a_models_name_stays_text(browser, tmp_path):
    name = "<img src=x onerror='document.title=1'>&amp;"
    model = shutil.copytree(TINY, tmp_path / name)
    assert plimsoll("plan", "--model", model, "--html", tmp_path / "plan.html").returncode == 0
    browser.open((tmp_path / "plan.html").as_uri())
    assert browser.text("h1") == str(model) and browser.run("document.images.length") == 0


@pytest.fixture(scope="module")
def every_task(tmp_path_factory):
    """One server with a key, and a model for each kind of task."""
    tables = [
        f'["{name}"]\nmodel = "{folder}"\nthreads = 1\n'
        + (f'task = "{task}"\n' if task else "")
        + (f'lora-adapters = {{ tuned = "{ADAPTERS / "llama"}" }}\n' * (name == "org/chat"))
        for name, (folder, task) in MODELS.items()
    ]
    file = tmp_path_factory.mktemp("models") / "models.toml"
    file.write_text("".join(tables))
    small = {"PLIMSOLL_MAX_IMAGE_PIXELS": 1_000_000, "PLIMSOLL_MAX_AUDIO_SECONDS": 60}
    with Server("--models", file, "--max-batch-size", 4, API_KEY=KEY, **small) as server:
        yield server.ready()


class Page:
    """/ui for one model, and what the endpoint answers without the page."""

    def __init__(self, browser, server, model=None, **size):
        self.browser, self.server = browser, server
        self.path = f"/models/{quote(model, safe='')}/invoke" if model else "/invocations"
        browser.open(f"{server.url}/ui" + (f"?model={model}" if model else ""), **size)
        self.wait_until("Serving")
        if browser.shows("#key"):
            browser.fill("#key", KEY)

    def wait_until(self, verdict):
        wait_for(lambda: self.browser.text("#verdict") == verdict)

    def endpoint(self, inputs, **parameters):
        body = {"inputs": inputs, "parameters": parameters}
        response = self.server.post(self.path, body, headers={"Authorization": f"Bearer {KEY}"})
        assert response.status_code == 200, response.text
        return response.json()

    def set(self, **values):
        for name, value in values.items():
            is_field = self.browser.each(f"#fields #{name}, #opening #{name}")
            selector = f"#{name}" if is_field else f"#parameter-{name}"
            match self.browser.of(selector, "it.type"):
                case "file":
                    self.browser.attach(selector, value)
                    # An image's preview moves the buttons below it.
                    if str(value).endswith(".png"):
                        wait_for(lambda: self.browser.of(".preview", "it.naturalWidth"))
                case "select-one":
                    self.browser.choose(selector, value)
                case _:
                    self.browser.fill(selector, str(value))

    def tab(self, title):
        self.browser.click(f"input[value={title}]")

    def send(self, **values):
        self.set(**values)
        self.browser.click("#send")
        return self.finish()

    def finish(self):
        wait_for(lambda: not self.browser.shows("#stop"))
        assert not self.browser.errors
        return self

    def said(self):
        return self.browser.of("#answer .text", "it.textContent")

    def notices(self):
        return " ".join(self.browser.each("#answer .notice"))

    def assert_bars(self, expected):
        """`expected` is pairs of a label and a score."""
        row = "[it.children[0].textContent, it.children[1].textContent, it.children[2].offsetWidth / it.offsetWidth]"  # noqa: E501
        rows = self.browser.each("#answer .bars li", row)
        assert len(rows) == len(expected) > 0, self.browser.text("#answer")
        scale = max(1, *(abs(score) for _, score in expected))
        for (label, figure, width), (name, score) in zip(rows, expected, strict=True):
            assert (label, float(figure)) == (name, pytest.approx(score, abs=0.001))
            assert width == pytest.approx(abs(score) / scale, abs=0.01)

    def snippet(self, client):
        self.browser.of("#code", "it.open = true")
        self.tab(client)
        code = self.browser.text("#snippet")
        assert KEY not in code
        return code


@pytest.fixture
def page_of(browser, every_task):
    yield lambda model, **size: Page(browser, every_task, model, **size)
    assert all(url.startswith((every_task.url, "data:")) for url in browser.requests)


def is_in_sight(browser, selector):
    box = browser.of(selector, "it.getBoundingClientRect().toJSON()")
    return box["height"] and box["top"] >= 0 and box["bottom"] <= browser.run("innerHeight") + 1


def scores(answer, key="label"):
    return [(it[key], it["score"]) for it in answer]


def test_a_generator_shows_its_text_its_tokens_chances_and_its_limit(browser, page_of):
    page = page_of("text")
    few = {"max_new_tokens": 6, "min_new_tokens": 6, "suppress_tokens": [0, 2, 3]}
    [expected] = page.endpoint("a ship", details=True, **few)
    page.send(prompt="a ship", more=json.dumps(few))
    assert page.said() == expected["generated_text"] and is_in_sight(browser, "#answer")
    assert "reached its limit" in page.notices() and "6 tokens in" in browser.text("#timing")

    colours = "getComputedStyle(it).backgroundColor"
    assert set(browser.each("#answer .token", colours)) == {"rgba(0, 0, 0, 0)"}
    browser.click("#colours")
    assert "rgba(0, 0, 0, 0)" not in browser.each("#answer .token", colours)
    chances = [100 * math.exp(it["logprob"]) for it in expected["details"]["tokens"]]
    assert browser.each("#answer .token", "parseFloat(it.title)") == pytest.approx(chances, 0.01)

    assert "truncated to its last 3" in page.send(more='{"truncate": 3}').notices()
    assert "higher --max-top-n-tokens" in page.send(more='{"top_n_tokens": 99}').notices()
    page.send(more="[")
    assert "must be a JSON object" in browser.text("#result")


def test_choices_are_bars(page_of):
    page = page_of("text").send(prompt="a ship", choices="yes, no, not yet")
    [expected] = page.endpoint("a ship", choices=["yes", "no", "not yet"])
    assert page.said() == expected["generated_text"]
    page.assert_bars(scores(expected["choices"]))


def test_a_chat_by_keyboard_has_its_system_prompt_its_turns_and_an_adapter(browser, page_of):
    page = page_of("org/chat", width=360, height=700)
    messages = [{"role": "system", "content": "Be brief."}]
    page.set(max_new_tokens=8, system="Be brief.")
    browser.press("Tab")

    def say(text, **parameters):
        messages.append({"role": "user", "content": text})
        few = {"max_new_tokens": 8, "return_full_text": False}
        [expected] = page.endpoint(messages, **few, **parameters)
        browser.call("Input.insertText", text=text)
        browser.press("Enter")
        assert page.finish().said() == expected["generated_text"] != ""
        messages.append({"role": "assistant", "content": expected["generated_text"]})

    say(HOSTILE)
    say("And then?")
    page.set(adapter_id="tuned")
    say("Again.", adapter_id="tuned")
    assert browser.each("#turns .text") == [it["content"] for it in messages[1:]]
    sent = re.search(r"messages=(.*),$", page.snippet("openai"), re.M)[1]
    assert ast.literal_eval(sent) == messages[:-1]
    assert browser.run("document.images.length") == 0
    assert browser.run("document.documentElement.scrollWidth <= innerWidth")

    # A look at the JSON loses nothing, and a seed keeps all its digits.
    page.set(seed=2**53 + 1)
    tabs = "document.querySelectorAll('#forms input')"
    browser.run(f"[...{tabs}].at(-1).click()")
    body = json.loads(browser.of("#body", "it.value"))
    assert (body["inputs"], body["parameters"]["seed"]) == (messages[:-1], 2**53 + 1)
    browser.run(f"{tabs}[0].click()")
    assert browser.each("#turns .text") == [it["content"] for it in messages[1:]]
    assert str(2**53 + 1) in page.snippet("boto3")

    # A message that is refused is no turn, and comes back to be sent again.
    page.send(prompt="long " * 200)
    assert "tokens" in page.notices() and browser.of("#prompt", "it.value") == "long " * 200
    assert len(browser.each("#turns .text")) == 6
    browser.click("#clear")
    browser.of("input[value=Chat]", "it.focus()")
    browser.press("ArrowRight")
    page.set(max_new_tokens=8, prompt="The ship")
    browser.press("Enter", modifiers=2)
    assert page.finish().said() == page.endpoint("The ship", max_new_tokens=8)[0]["generated_text"]
    assert browser.each("#answer .echo") == ["The ship"] and not browser.shows("#turns")


def test_the_conversational_task_gets_its_own_body(page_of):
    page = page_of("conversation")
    first = page.send(prompt="Hello", max_new_tokens=8).said()
    turn = {"text": "And?", "past_user_inputs": ["Hello"], "generated_responses": [first]}
    assert (
        page.send(prompt="And?").said() == page.endpoint(turn, max_new_tokens=8)["generated_text"]
    )


def test_labels_and_guesses_are_bars(browser, page_of):
    page = page_of("classes").send(prompt="a ship")
    page.assert_bars(scores(page.endpoint("a ship", top_k=None)))
    assert "best first" in browser.of("#parameter-top_k", "(it.focus(), meaning.textContent)")

    page = page_of("zero-shot").send(
        prompt="tea", candidate_labels="<b>, a", hypothesis_template="{}"
    )
    expected = page.endpoint("tea", candidate_labels=["<b>", "a"], hypothesis_template="{}")
    page.assert_bars(list(zip(expected["labels"], expected["scores"], strict=True)))

    page = page_of("masks")
    assert "<mask>" in browser.of("#prompt", "it.value")
    page.send(prompt="a <mask>").assert_bars(scores(page.endpoint("a <mask>"), "token_str"))


def test_entities_and_answers_are_marked_in_the_text(browser, page_of):
    # The emoji is one character to the server, and two to JavaScript.
    text = "a \U0001f6a2 <b>ship</b> of tea"
    page = page_of("entities").send(prompt=text)
    found = page.endpoint(text, aggregation_strategy="simple")
    expected = [[text[it["start"] : it["end"]], it["entity_group"]] for it in found]
    assert browser.each("#answer mark", "[it.textContent, it.dataset.label]") == expected != []
    assert page.said() == text

    page = page_of("questions").send(prompt="what?", context=text, top_k=2)
    found = page.endpoint({"question": "what?", "context": text}, top_k=2)
    page.assert_bars(scores(found, "answer"))
    assert browser.each("#answer mark") == [found[0]["answer"]] and page.said() == text


def test_embedders_and_rankers_compare_texts(page_of):
    text, others = "a ship", ["some tea", "the boat"]

    def compared(model):
        return page_of(model).send(prompt=text, others="\n".join(others))

    def cosines(vectors):
        first, *rest = (it / numpy.linalg.norm(it) for it in map(numpy.array, vectors))
        return [(other, first @ it) for other, it in zip(others, rest, strict=True)]

    page = compared("embeddings")
    page.assert_bars(cosines(page.endpoint([text, *others])["embeddings"]))
    page = compared("features")
    page.assert_bars(cosines(numpy.mean(it[0], axis=0) for it in page.endpoint([text, *others])))
    page = compared("similarity")
    found = page.endpoint({"source_sentence": text, "sentences": others})["similarities"]
    page.assert_bars(list(zip(others, found, strict=True)))
    page = compared("ranks")
    found = page.endpoint({"query": text, "texts": others})
    page.assert_bars([(others[it["index"]], it["score"]) for it in found])
    page = compared("sparse")
    found = page.endpoint([text, *others])["embeddings"]
    first, *rest = ({it["index"]: it["value"] for it in weights} for weights in found)
    products = [sum(first.get(index, 0) * value for index, value in it.items()) for it in rest]
    page.assert_bars(list(zip(others, products, strict=True)))


def test_speech_and_images_take_a_file(browser, page_of):
    boat, speech = (base64.b64encode(it.read_bytes()).decode() for it in [BOAT, SPEECH])
    page = page_of("speech").send(file=SPEECH)
    assert page.said() == page.endpoint(speech)["text"]
    page = page_of("images").send(file=BOAT)
    page.assert_bars(scores(page.endpoint(boat)))
    page = page_of("captions").send(file=BOAT, candidate_labels="a boat, tea")
    page.assert_bars(scores(page.endpoint(boat, candidate_labels=["a boat", "tea"])))
    page = page_of("image-features").send(file=BOAT, pool="true")
    [vector] = page.endpoint(boat, pool=True)
    assert f"{len(vector)} numbers\n\n{vector[0]:.4f}, " in browser.text("#answer")


def printed(page, folder, capsys, monkeypatch):
    """What each of the page's three snippets prints."""
    monkeypatch.setenv("API_KEY", KEY)
    monkeypatch.chdir(folder)
    command = ["bash", "-c", page.snippet("curl")]
    variables = environment({"API_KEY": KEY})
    outputs = [subprocess.run(command, env=variables, capture_output=True, text=True).stdout]
    for client in "boto3", "openai":
        exec(page.snippet(client), {})
        outputs.append(capsys.readouterr().out.removesuffix("\n"))
    return outputs


def test_a_copied_request_gives_the_pages_answer(browser, page_of, tmp_path, capsys, monkeypatch):
    page = page_of("org/chat").send(prompt=HOSTILE, max_new_tokens=8, adapter_id="tuned")
    curl, boto3, openai = printed(page, tmp_path, capsys, monkeypatch)
    assert curl == boto3 and json.loads(curl)[0]["generated_text"][-1]["content"] == page.said()
    assert openai == page.said() and "chat.completions" in browser.text("#snippet")

    browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite"])
    browser.click("#copy")
    wait_for(lambda: browser.text("#copy") == "Copied")
    assert browser.run("navigator.clipboard.readText()") == browser.text("#snippet")

    image = shutil.copy(BOAT, tmp_path / "-it's $(false).png")
    for model, values in [
        ("images", {"file": image}),
        ("captions", {"file": image, "candidate_labels": HOSTILE + ", tea"}),
        ("zero-shot", {"prompt": "\u00e9\n'", "multi_label": "true", "hypothesis_template": "{}"}),
    ]:
        page = page_of(model).send(**values)
        shown = json.loads(browser.of("#raw pre", "it.textContent"))
        outputs = printed(page, tmp_path, capsys, monkeypatch)
        assert [json.loads(it) for it in outputs] == [shown] * 3, model


def test_the_key_is_asked_for_and_the_models_are_offered(browser, page_of, every_task):
    page = page_of("classes")
    assert browser.each("#model option") == list(MODELS)
    browser.fill("#key", "wrong")
    assert "the API key is missing or wrong" in page.send(prompt="a").notices()
    browser.choose("#model", "questions")
    wait_for(lambda: browser.shows("#context"))
    assert browser.text("h1") == "questions" and "question-answering" in browser.text("header")
    assert browser.run("location.search") == "?model=questions"
    assert KEY not in every_task.get("/ui").text + every_task.get("/ui/state").text + every_task.log
    assert_drawn_to_scale(browser, every_task.get("/info").json()["models"][6]["plan"])

    # A proxy that renames the server makes the page's own requests for its modules look like this.
    foreign = {"Origin": "http://proxy.example"}
    assert every_task.get("/ui/main.js", headers=foreign).status_code == 200
    assert every_task.get("/ui/state", headers=foreign).status_code == 403

    page_of("nobody")
    assert "No model here is named “nobody”" in browser.text("#problem")


def test_every_default_in_the_document_is_the_one_in_force(every_task):
    """Asking for a documented default gives the same answer as leaving it out."""
    document = every_task.get("/api-doc/openapi.json").json()
    examples = document["paths"]["/invocations"]["post"]["requestBody"]["content"]
    examples = [it["value"] for it in examples["application/json"]["examples"].values()]
    assert [it["model"] for it in examples] == list(MODELS)
    for body in examples:
        model = every_task.get("/ui/state", params={"model": body["model"]}).json()["model"]
        declared = document["components"]["schemas"][model["parameters_schema"]]["properties"]
        defaults = {name: it["default"] for name, it in declared.items() if "default" in it}
        if body["inputs"] == "THE FILE IN BASE64":
            file = SPEECH if body["model"] == "speech" else BOAT
            body["inputs"] = base64.b64encode(file.read_bytes()).decode()
        given = body.get("parameters", {})
        # The examples are longer than some of these models take.
        given |= {"long_input": "truncate"} if "long_input" in declared else {}
        bodies = [body | {"parameters": it} for it in [given, defaults | given]]
        headers = {"Authorization": f"Bearer {KEY}"}
        plain, explicit = (every_task.post("/invocations", it, headers=headers) for it in bodies)
        assert plain.status_code == 200, (body["model"], plain.text)
        assert explicit.json() == plain.json(), body["model"]


HOOKS = """
    def predict_fn(data, model):
        if "german" in data:
            return {"length": len(data["german"]), "keys": list(data)}
        [result] = model(data["inputs"], **data.get("parameters", {}))
        return [{"translation_text": "<i>" + result["translation_text"], "keys": list(data)}]
"""


def test_the_task_and_the_hooks_answer(browser, serve, tmp_path):
    model = model_with(tmp_path / "model", HOOKS)
    prefix = '{"prefix": "private: ", "suppress_tokens": [0, 1, 2, 3]}'
    server = serve("--model", model, "--task", "translation_en_to_de", "--parameters", prefix)
    page = Page(browser, server).send(prompt="a ship")
    [expected] = server.post("/invocations", {"inputs": "a ship"}).json()
    assert page.said() == expected["translation_text"] and expected["keys"] != []
    assert json.loads(browser.text("#raw pre")) == [expected]
    assert "reached its limit" in page.send(max_new_tokens=2).notices()
    assert "predict_fn" in browser.text("#plan") and "private" not in server.get("/ui/state").text

    page.tab("JSON")
    assert json.loads(browser.of("#body", "it.value"))["inputs"] == "a ship"
    page.send(body='{"german": "Schiff"}')
    assert json.loads(browser.text("#answer"))["length"] == 6


def test_the_fallback_gets_its_tasks_form(browser, serve, tmp_path):
    server = serve("--model", configured(tmp_path / "model", RESNET), **STAND_IN)
    page = Page(browser, server).send(file=BOAT)
    page.assert_bars(scores(server.send(BOAT.read_bytes(), "image/png").json()))


def test_stopping_and_restarting(browser, serve, tmp_path):
    server = serve("--model", TINY_T5, "--threads", 1, MAX_TOTAL_TOKENS=32_000, MAX_INPUT_TOKENS=64)
    assert f"try it at {server.url}/ui, and read its API at {server.url}/docs" in server.log
    page = Page(browser, server)
    endless = {"max_new_tokens": 30_000, "suppress_tokens": [0, 1, 2, 3]}
    page.set(prompt="a ship", more=json.dumps(endless))

    browser.click("#send", times=2)
    wait_for(lambda: page.said() and browser.text("#running") == "1")
    assert browser.text("#cache") != "0%"
    page.set(prompt="")
    browser.click("#stop")
    assert page.finish().notices() == "Stopped." and page.said()
    server.wait_until_idle()
    assert server.metric("tgi_request_count") == 1

    page.set(prompt="a ship")
    browser.click("#send")
    begun = wait_for(page.said)
    server.process.kill()
    page.wait_until("Unreachable")
    assert page.said().startswith(begun) and "connection" in page.notices()
    assert set(browser.each("#requests, #speed, #running, #waiting, #cache")) == {"–"}

    # The next server at that address loads slowly, and has another model and a key.
    model = model_with(tmp_path / "model", OWN_MODEL, base=None)
    (model / "wait").touch()
    with Server("--model", model, PORT=server.port, API_KEY=KEY) as second:
        page.wait_until("Loading")
        assert browser.text("h1") == "Plimsoll" and not browser.shows(".memory")
        assert second.listening().get("/ui").headers["content-type"].startswith("text/html")
        (model / "wait").unlink()
        page.wait_until("Serving")
        assert browser.text("h1") == str(model) and browser.of("#prompt", "it.value") == "a ship"
        browser.fill("#key", KEY)
        page.set(more='{"sleep": 1.5}')
        browser.click("#send")
        wait_for(lambda: second.metric("tgi_batch_current_size") == 1)
        assert json.loads(page.finish().browser.text("#answer"))["upper"] == "A SHIP"


@contextmanager
def under_load(server, body):
    done = Event()

    def ask():
        while not done.is_set():
            assert server.post("/models/a%20b/invoke", body).status_code == 200

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(ask) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    for user in users:
        user.result()


def test_a_multi_model_server_and_a_classifier_under_load(browser, serve):
    server = serve("--multi-model", "--threads", 1, PLIMSOLL_MODELS_DIR=ROOT)
    browser.open(f"{server.url}/ui")
    wait_for(lambda: browser.text("#verdict") == "No model")
    assert not browser.shows("#try")
    order = {"model_name": "a b", "url": str(HEADS / "bert-nli")}
    assert server.post("/models", order).status_code == 200
    wait_for(lambda: browser.text("#verdict") == "Serving")
    page = Page(browser, server, "a%20b").send(prompt="tea")
    page.assert_bars(scores(server.answer("/models/a%20b/invoke", "tea", top_k=None)))
    assert 'TargetModel="a b"' in page.snippet("boto3")

    with under_load(server, {"inputs": ["a ship"] * 64}):
        server.wait_until_busy()
        wait_for(lambda: "0" not in browser.each("#requests, #reading"))
    assert not browser.shows("#speed") and server.metric("tgi_request_duration_count") > 2


def test_docs_explains_a_request_and_tries_it(browser, serve):
    server = serve("--model", TINY_T5, API_KEY=KEY)
    browser.open(f"{server.url}/docs")
    paths = server.get("/api-doc/openapi.json").json()["paths"]
    wait_for(lambda: set(browser.each(".opblock-summary-path", "it.dataset.path")) == set(paths))

    browser.click(".btn.authorize")
    browser.fill(".modal-ux input", KEY)
    browser.click(".modal-ux .authorize")
    browser.click(".modal-ux .close-modal")
    browser.click(".opblock-summary-control")
    body = json.loads(wait_for(lambda: browser.of(".body-param__text", "it.value")))
    browser.click(".execute")
    shown = browser.text(".live-responses-table .highlight-code pre")
    expected = server.post("/invocations", body, headers={"Authorization": f"Bearer {KEY}"})
    assert expected.status_code == 200 and json.loads(shown) == expected.json()
    curl = browser.text(".curl-command")
    assert "Bearer YOUR_KEY" in curl and KEY not in curl and f"{server.url}/invocations" in curl

    titles = ".models .json-schema-2020-12__title"
    browser.each(titles, "it.textContent == 'FillMaskParameters' && it.click()")
    wait_for(lambda: "top_k" in browser.each(titles))
    browser.each(titles, "it.textContent == 'top_k' && it.click()")
    wait_for(lambda: "guesses to give for each mask. Default: 5." in browser.text(".models"))
    assert not browser.errors
    assert all(url.startswith((server.url, "data:")) for url in browser.requests)
