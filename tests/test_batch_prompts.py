"""What `run` and `batch` make of a text, and of tables as pandas and Arrow save them."""

import json
import shutil

import pandas
import pytest
from batching import batch, cause, parse_lines, write_lines
from conftest import ROOT, SMOL, T5, TINY, TINY_T5, plimsoll

FRANCE = "What is the capital of France?"
SHORT = ["--parameters", '{"max_new_tokens": 2}']


def prompts_of(source, *flags, code=0):
    """The first three, as the model gets them."""
    flags = ["--input", source, "--limit", 3, "--json", "--model", TINY_T5, "--raw", *SHORT, *flags]
    result = plimsoll("batch", *flags)
    assert result.returncode == code, result.stderr
    return [sample["prompt"] for sample in json.loads(result.stdout)["samples"]]


def test_a_text_is_the_users_turn_and_the_output_is_the_reply(smol, tmp_path):
    chat = [{"role": "user", "content": FRANCE}]
    reply = smol.answer("/generate", chat)["generated_text"]
    assert "Paris" in reply
    model = ["--model", SMOL, "--dtype", "float32"]
    assert plimsoll("run", *model, FRANCE).stdout == reply + "\n"
    marked = smol.post("/chat_tokenize", {"messages": chat}).json()["templated_text"]
    source = write_lines(tmp_path / "in.jsonl", [FRANCE, {"inputs": FRANCE}, marked])
    for target in [model, ["--url", smol.url]]:
        lines = parse_lines(batch(source, "-", *target).stdout)
        assert [line["output"] for line in lines] == [[{"generated_text": reply}]] * 3
    raw = parse_lines(batch(source, "-", "--url", smol.url, "--raw", *SHORT).stdout)[0]["output"]
    assert raw == smol.answer("/invocations", FRANCE, max_new_tokens=2)


def test_a_system_prompt_goes_into_the_template_or_is_refused(smol, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [FRANCE])
    chat = [{"role": "system", "content": "Answer in French."}, {"role": "user", "content": FRANCE}]
    flags = [
        "--url",
        smol.url,
        "--system",
        chat[0]["content"],
        "--parameters",
        '{"max_new_tokens": 9}',
    ]
    [line] = parse_lines(batch(source, "-", *flags).stdout)
    assert line["output"] == [smol.answer("/generate", chat, max_new_tokens=9)]
    assert "--raw leaves it out" in cause(batch(source, "-", *flags, "--raw", code=2))
    assert "has none" in cause(plimsoll("run", "--model", T5, "--system", "a", "b"))


def seen(server, inputs, **parameters):
    """The prompt that the model got, once it was cut."""
    parameters |= {"long_input": "truncate", "max_new_tokens": 1, "decoder_input_details": True}
    prefill = server.answer("/generate", inputs, **parameters)["details"]["prefill"]
    return "".join(token["text"] for token in prefill)


def test_a_cut_takes_the_oldest_turns_and_then_the_longest_text(serve):
    server = serve("--model", TINY, "--max-input-tokens", 150, "--max-total-tokens", 200)
    system = {"role": "system", "content": "RULES"}
    turns = [
        {"role": role, "content": f"{role}{n}"} for n in range(30) for role in ("user", "assistant")
    ]
    prompt = seen(server, [system, *turns, {"role": "user", "content": "WHY?"}])
    assert all(part in prompt for part in ["RULES", "user29", "assistant29", "WHY?"])
    assert "user0" not in prompt
    prompt = seen(server, [system, *turns, {"role": "user", "content": "x " * 500 + "WHY?"}])
    assert "RULES" in prompt and "x WHY?" in prompt and "user29" not in prompt
    text = "Article: FIRST " + "y " * 50_000 + "LAST Is it?"
    for inputs in [text, [system, {"role": "user", "content": text}]]:
        prompt = seen(server, inputs, cut_range=[9, len(text) - 7])
        assert "Article: FIRST y" in prompt and " Is it?" in prompt and "LAST" not in prompt


def test_a_template_keeps_its_question_and_loses_the_end_of_its_column(t5, tmp_path):
    template = "Article: {text}\nIs it about sport?"
    words = ["goal", *["tea"] * 300]
    source = write_lines(tmp_path / "in.jsonl", [" ".join(words)])
    flags = ["--model", T5, "--dtype", "float32", "--template", template, "--choices", "yes,no"]
    result = batch(source, "-", *flags, "--long-input", "truncate", "--max-input-tokens", 40)
    [line] = parse_lines(result.stdout)
    frame = len(t5.answer("/tokenize", template.format(text="")))
    kept = template.format(text=" ".join(words[: 40 - frame]))
    assert line["output"] == t5.answer("/invocations", kept, choices=["yes", "no"])
    cut = ["--parameters", '{"truncation": true}', "--max-input-tokens", 40]
    assert batch(source, "-", *flags, *cut).stdout == result.stdout
    assert "1 of 1 records: input was truncated to N tokens, inside its template" in result.stderr


def test_answers_run_to_their_end_and_one_that_is_cut_is_marked_and_counted(t5, tmp_path):
    text = "Translate to German: On Monday my brother and my sister walk to the old market, "
    text += "where they buy apples, bread, cheese and a small bottle of milk for their mother."
    short = {"inputs": text, "parameters": {"max_new_tokens": 5}}
    source, output = (
        write_lines(tmp_path / "in.jsonl", [{"inputs": text}, short]),
        tmp_path / "out.csv",
    )
    result = batch(source, output, "--url", t5.url)
    whole, cut = pandas.read_csv(output).to_dict("records")
    assert (
        whole["output"] == t5.answer("/invocations", text, max_new_tokens=200)[0]["generated_text"]
    )
    assert whole["generated_tokens"] > 20 and whole["finish_reason"] == "stop"
    assert (cut["generated_tokens"], cut["finish_reason"]) == (5, "length")
    assert "1 of 2 records: the answer was cut" in result.stderr and "1 with notices" in cause(
        result
    )


def test_a_chat_model_summarizes_in_pieces_and_gives_the_summary_alone(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["Rain fell on the hills. " * 20])
    flags = ["--task", "summarization", "--long-input", "chunk", "--max-input-tokens", 200]
    [line] = parse_lines(batch(source, "-", "--model", TINY, *flags, *SHORT).stdout)
    assert "chunked" in line["notices"][0] and "Rain" not in line["output"][0]["summary_text"]


def test_a_sentence_model_gives_a_vector_for_each_row(tmp_path):
    source, model = (
        write_lines(tmp_path / "in.jsonl", ["a b", "c"]),
        ROOT / "tests/fixtures/tasks/bert",
    )
    model = shutil.copytree(model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"architectures": ["BertModel"]}
    (model / "config.json").write_text(json.dumps(config))
    named = batch(source, "-", "--model", model, "--task", "sentence-embeddings").stdout
    assert batch(source, "-", "--model", model).stdout == named and "embeddings" in named


def test_cells_of_json_are_a_chat_and_its_schema(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    schema = {
        "type": "object",
        "properties": {"n": {"const": 7}},
        "required": ["n"],
        "additionalProperties": False,
    }
    asked = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    cells = {"messages": [json.dumps(chat), str(chat)], "response_format": json.dumps(asked)}
    pandas.DataFrame(cells).to_csv(source := tmp_path / "in.csv", index=False)
    batch(source, tmp_path / "out.csv", "--model", TINY, code=4)
    good, bad = pandas.read_csv(tmp_path / "out.csv").to_dict("records")
    assert json.loads(good["output"]) == {"n": 7} and good["n"] == 7
    assert "`messages` is not JSON" in bad["error"]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl", "a.json", "indented.json"])
def test_a_table_gives_the_same_prompts_in_every_format(tmp_path, name):
    frame = pandas.DataFrame(
        {"title": ["a: {1}", None, None], "body": ['b, "c"', "d", None]}, index=[5, 3, 9]
    )
    source = tmp_path / name
    {
        "a.csv": lambda: frame.to_csv(source),
        "a.parquet": lambda: frame.to_parquet(source),
        "a.jsonl": lambda: frame.to_json(source, orient="records", lines=True),
        "a.json": lambda: frame.to_json(source),
        "indented.json": lambda: frame.to_json(source, indent=2),
    }[name]()
    assert prompts_of(source, "--template", "{title}|{body}", code=4) == [
        'a: {1}|b, "c"',
        "|d",
        None,
    ]


def test_a_frame_may_be_larger_than_a_record_and_a_request_is_no_frame(tmp_path):
    pandas.DataFrame({"note": ["x" * 2**21] * 3, "inputs": [*"abc"]}).to_json(tmp_path / "a.json")
    assert prompts_of(tmp_path / "a.json") == [*"abc"]
    source = write_lines(tmp_path / "one.json", [{"inputs": {"question": "a", "context": "a b"}}])
    assert (
        len(
            parse_lines(batch(source, "-", "--model", ROOT / "tests/fixtures/tasks/bert-qa").stdout)
        )
        == 1
    )


def test_parquet_keeps_float32s_digits_and_its_partitions(tmp_path):
    frame = pandas.DataFrame({"price": [19.99, 0.1], "shop": ["a/b c", "d"], "year": [2025, 2026]})
    frame.astype({"price": "float32"}).to_parquet(tmp_path / "in", partition_cols=["shop", "year"])
    prompts = prompts_of(tmp_path / "in", "--template", "{price} {shop} {year}")
    assert prompts == ["19.99 a/b c 2025", "0.1 d 2026"]
