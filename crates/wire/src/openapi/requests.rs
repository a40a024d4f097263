//! The bodies of OpenAI's, TEI's and the managing routes. A key that stands for a parameter takes
//! its schema from that parameter's declaration.

use serde_json::{Value, json};
use tasks::parameters::value::{list_of as list, one_or_list_of as one_or_list, typed as of};
use tasks::parameters::{described, pipelines};
use tasks::{EncoderTask, Parameters, Task};

use super::schema::{ANY_REQUEST, about, named, object, with_example};
use crate::openai::{RENAMED, SAME_NAME};

pub(super) fn schemas() -> Value {
    let part = object(&["type", "text"], json!({"type": {"const": "text"}, "text": of("string")}));
    let text_or_ids = json!({"anyOf": [of("string"), list(of("integer"))]});
    let chat = json!([{"role": "user", "content": "Name a colour."}]);
    let texts = ["The ship is loaded.", "I like tea."];
    let embed = |name| declared(Task::Encoder(EncoderTask::Embed), name);
    let speech = |name| declared(Task::Transcription, name);
    let adapter = "A folder or an archive within `--models-dir`.";
    json!({
        "ChatRequest": with_example(openai("messages", json!({
            "messages": about(list(named("Message")), "The chat so far. A last message from the assistant is continued."),
            "logprobs": flag("Adds each token's log-probability. Default: false."),
        })), json!({"messages": chat, "max_tokens": 20})),
        "CompletionRequest": with_example(openai("prompt", json!({
            "prompt": about(one_or_list(text_or_ids.clone()), "A text, token ids, or a list of either."),
            "logprobs": described(of("integer"), "Adds each token's log-probability, and this many alternatives."),
            "echo": flag("Puts the prompt in front of the answer. Default: false."),
        })), json!({"prompt": "The ship is", "max_tokens": 20})),
        "ResponseRequest": with_example(response_request(), json!({"input": "Name a colour.", "max_output_tokens": 20})),
        "Message": object(&["role"], json!({
            "role": with_example(about(of("string"), "`system`, `user`, `assistant` or `tool`."), json!("user")),
            "content": about(json!({"anyOf": [of("string"), list(part), of("null")]}), "The text, whole or in parts."),
            "reasoning": text("What the assistant thought before its content."),
            "reasoning_content": text("Another name of `reasoning`."),
            "tool_calls": described(list(named("ToolCall")), "The calls that the assistant made."),
            "tool_call_id": text("The call that a `tool` message answers."),
        })),
        "ToolCall": object(&["function"], json!({
            "id": of("string"),
            "type": {"const": "function"},
            "function": object(&["name"], json!({"name": of("string"), "arguments": {"type": ["string", "object"]}})),
        })),
        "EmbeddingRequest": with_example(object(&["input"], json!({
            "input": about(one_or_list(of("string")), "A text, or a list of them."),
            "encoding_format": described(json!({"enum": ["float", "base64"]}), r#"`base64` packs little-endian float32. Default: "float"."#),
            "dimensions": embed("dimensions"),
            "truncate": flag("Cuts a text that is over the limit. Default: it is refused, unless `--long-input` is `truncate`."),
            "model": model(),
        })), json!({"input": texts})),
        "AudioForm": object(&["file"], json!({
            "file": about(json!({"type": "string", "format": "binary"}), "The recording."),
            "model": blank(model()),
            "language": blank(text(speech("language")["description"].as_str().unwrap_or_default())),
            "prompt": blank(text(speech("prompt")["description"].as_str().unwrap_or_default())),
            "temperature": described(of("number"), "Above 0 it samples. Default: 0."),
            "response_format": described(
                json!({"type": "string", "enum": ["json", "text", "srt", "vtt", "verbose_json"]}),
                r#"`srt` and `vtt` are subtitles, and `verbose_json` adds the segments. Default: "json"."#,
            ),
            "stream": flag("Gives events, once the whole recording is heard. Default: false."),
        })),
        "EmbedRequest": with_example(tei(&["inputs"], json!({
            "inputs": about(one_or_list(text_or_ids), "A text, token ids, or a list of either."),
            "normalize": flag("Whether each vector of `/embed` has the length 1. Default: true."),
            "dimensions": embed("dimensions"),
        })), json!({"inputs": texts})),
        "SimilarityRequest": with_example(object(&["inputs"], json!({
            "inputs": about(
                object(&["source_sentence", "sentences"], json!({"source_sentence": of("string"), "sentences": list(of("string"))})),
                "A text, and the texts to compare it with.",
            ),
            "parameters": about(tei(&[], json!({})), "How the texts are read."),
        })), json!({"inputs": {"source_sentence": "The cargo is aboard.", "sentences": texts}})),
        "RerankRequest": with_example(tei(&["query"], json!({
            "query": about(of("string"), "What the texts are ranked for."),
            "texts": about(list(of("string")), "The texts to rank."),
            "documents": about(list(json!({"type": ["string", "object"]})), "In place of `texts`, for an answer in vLLM's shape."),
            "top_n": declared(Task::Encoder(EncoderTask::Rank), "top_k"),
            "raw_scores": flag("Gives logits, with no sigmoid. Default: false."),
            "return_text": flag("Repeats each of `texts` beside its score. Default: false."),
            "return_documents": flag("Repeats each of `documents` beside its score. Default: true."),
        })), json!({"query": "Is it loaded?", "texts": texts})),
        "DecodeRequest": with_example(object(&["ids"], json!({
            "ids": about(list(one_or_list(of("integer"))), "Token ids, or a list of such lists."),
            "skip_special_tokens": flag("Leaves special tokens out of the text. Default: true."),
        })), json!({"ids": [10, 11, 12]})),
        "VertexRequest": with_example(object(&[], json!({
            "instances": about(list(named(ANY_REQUEST)), "Bodies that ask for text, up to `--max-client-batch-size`."),
        })), json!({"instances": [{"inputs": "The ship is", "parameters": {"max_new_tokens": 20}}]})),
        "LoadRequest": with_example(object(&["model_name", "url"], json!({
            "model_name": about(of("string"), "The name that requests will use."),
            "url": about(of("string"), "The model's folder, within `--models-dir`."),
        })), json!({"model_name": "summaries", "url": "/opt/ml/models/summaries/model"})),
        "AdapterRequest": with_example(object(&[], json!({
            "name": about(of("string"), "The name that requests will use. An update needs none."),
            "src": about(of("string"), adapter),
            "preload": flag("Puts it in an idle slot now. Default: true."),
            "pin": flag("Has it keep its slot. Default: false, or in an update as it was."),
        })), json!({"name": "legal", "src": "/opt/ml/adapters/legal"})),
        "LoraRequest": with_example(object(&["lora_name"], json!({
            "lora_name": about(of("string"), "The name that requests use."),
            "lora_path": about(of("string"), adapter),
            "load_inplace": flag("Replaces an adapter of that name. Default: false."),
        })), json!({"lora_name": "legal", "lora_path": "/opt/ml/adapters/legal"})),
    })
}

fn flag(meaning: &str) -> Value {
    described(of("boolean"), meaning)
}

fn text(meaning: &str) -> Value {
    described(of("string"), meaning)
}

/// A viewer fills a form's field with the word `string`, unless it has an example.
fn blank(schema: Value) -> Value {
    with_example(schema, json!(""))
}

fn declared(task: Task, name: &str) -> Value {
    pipelines::schemas(&task)[name].take()
}

pub(super) fn model() -> Value {
    text(
        "Chooses an adapter, or one of several models. Default: the only model that suits the route.",
    )
}

fn stream() -> Value {
    flag("Gives the answer as server-sent events. Default: false.")
}

fn tei(required: &[&str], mut properties: Value) -> Value {
    let embed = |name| declared(Task::Encoder(EncoderTask::Embed), name);
    properties["prompt_name"] = embed("prompt_name");
    properties["truncate"] = flag(
        "Cuts a text that is over the limit. Default: true, unless `--long-input` is `refuse`.",
    );
    properties["truncation_direction"] = embed("truncation_direction");
    object(required, properties)
}

/// The schema of a parameter of generation, as OpenAI's routes take it.
fn parameter(name: &str) -> Value {
    let mut schema = Value::from(Parameters::schema(name));
    if name == "temperature" {
        let meaning = schema["description"].as_str().unwrap_or_default();
        schema["description"] = format!("{meaning} This route samples unless it is 0.").into();
    }
    schema
}

fn response_request() -> Value {
    let kinds = ["message", "reasoning", "function_call", "function_call_output"];
    let texts = json!({"anyOf": [of("string"), list(object(&[], json!({"text": of("string")})))]});
    let mut item = json!({"type": {"enum": kinds}, "content": texts, "output": texts});
    ["role", "call_id", "name", "arguments"].iter().for_each(|key| item[key] = of("string"));
    let input = json!({"anyOf": [of("string"), list(object(&[], item))]});
    let mut properties = json!({
        "input": about(input, "The user's turn, or the items of the chat so far."),
        "model": model(),
        "instructions": text("The system prompt."),
        "max_output_tokens": parameter("max_new_tokens"),
        "text": described(object(&[], json!({"format": of("object")})), "Its `format` is a JSON schema for the answer."),
        "reasoning": described(object(&[], json!({"effort": of("string")})), "Its `effort` is `reasoning_effort`."),
        "truncation": described(json!({"enum": ["auto", "disabled"]}), r#"`auto` cuts an input that is over the limit. Default: "disabled"."#),
        "stream": stream(),
    });
    SAME_NAME.iter().for_each(|name| properties[name] = parameter(name));
    object(&["input"], properties)
}

fn openai(required: &str, mut properties: Value) -> Value {
    let same = SAME_NAME.iter().map(|&name| (name, name));
    for (theirs, ours) in RENAMED.iter().copied().chain(same) {
        properties[theirs] = parameter(ours);
    }
    properties["model"] = model();
    properties["stream"] = stream();
    let usage = flag("Ends a stream with the counts of tokens. Default: false.");
    properties["stream_options"] =
        described(object(&[], json!({"include_usage": usage})), "Options for a stream.");
    properties["ignore_eos"] = flag("Generates on past an end token. Default: false.");
    properties["include_stop_str_in_output"] =
        flag("Keeps the stop string at the end of the text. Default: false.");
    object(&[required], properties)
}
