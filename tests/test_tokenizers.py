"""What a tokenizer means for a whole answer. Its ids are compared in `crates/store/tests`."""

import json
import shutil

import pytest
from conftest import TINY, events, plimsoll

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
PROMPT = "user: Hi\nassistant:"


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_run_of_byte_tokens_reads_the_same_on_every_route(serve, tmp_path):
    """The model's four tokens are respelled as a good byte, a letter, a good byte and a bad one."""
    model = shutil.copytree(TINY, tmp_path / "model")
    edit(model / "tokenizer.json", post_processor=None)
    said = serve("--model", model).post("/v1/chat/completions", CHAT).json()
    said = said["choices"][0]["message"]["content"]
    saved = json.loads((model / "tokenizer.json").read_text())["model"]
    for letter, byte in {said[0]: "<0x0A>", said[2]: "<0x3B>", said[3]: "<0x9A>"}.items():
        assert letter not in PROMPT and said.count(letter) == 1
        saved["vocab"][byte] = saved["vocab"].pop(letter)
    edit(model / "tokenizer.json", model=saved, decoder={"type": "ByteFallback"})
    server = serve("--model", model)
    # What the tokenizers library decodes those four to.
    expected = f"\n{said[1]}\ufffd\ufffd"

    whole = server.answer("/invocations", PROMPT, max_new_tokens=4, return_full_text=False)
    assert whole[0]["generated_text"] == expected
    chat = server.post("/v1/chat/completions", CHAT).json()
    assert chat["choices"][0]["message"]["content"] == expected
    chunks = events(server.post("/v1/chat/completions", CHAT | {"stream": True}))
    assert "".join(it["choices"][0]["delta"].get("content") or "" for it in chunks) == expected
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 4}}
    tokens = [
        (it["index"], it["token"]["text"]) for it in events(server.post("/generate_stream", body))
    ]
    assert tokens == [(1, "\n"), (2, said[1]), (3, ""), (4, "\ufffd\ufffd")]
    stopped = server.post("/v1/chat/completions", CHAT | {"stop": ["\n"]}).json()
    assert stopped["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"tokenizer_class": "TokenizersBackend"}, None),
        ({"tokenizer_class": "PLBartTokenizer"}, "PLBartTokenizer"),
        ({"backend": "tokenizers", "sanitize_control_tokens": True}, "sanitize_control_tokens"),
    ],
)
def test_a_tokenizer_that_only_transformers_has_is_named(tmp_path, changes, why):
    model = shutil.copytree(TINY, tmp_path / "model")
    edit(model / "tokenizer_config.json", **changes)
    result = plimsoll("run", "--model", model, "--fallback", "never", "a")
    assert result.returncode == (1 if why else 0), result.stderr
    assert not why or why in result.stderr
