//! The shapes of bodies and answers. The types of parameters come from their declarations.

use serde_json::{Map, Value, json};
use tasks::Parameters;
use tasks::parameters::value::{list_of as list, typed as of};

use crate::openai::{RENAMED, SAME_NAME};

pub fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn object(required: &[&str], properties: impl Into<Value>) -> Value {
    json!({"type": "object", "required": required, "properties": properties.into()})
}

pub fn all() -> Value {
    let (text, integer, messages) = (of("string"), of("integer"), list(named("Message")));
    let input = json!({"anyOf": [text, messages]});
    let parameters =
        Parameters::NAMES.iter().map(|&name| (name.to_owned(), Parameters::schema(name).into()));
    let part = object(&["type", "text"], json!({"type": {"const": "text"}, "text": text}));
    let tokens = list(named("Token"));
    let any_request = json!({"anyOf": (["GenerateRequest", "ChatRequest", "ResponseRequest", "CompletionRequest"].map(named))});
    json!({
        "GenerateRequest": object(&["inputs"], json!({
            "inputs": {"anyOf": [text, messages, list(input)], "examples": ["Name a colour."]},
            "parameters": named("Parameters"),
            "stream": of("boolean"),
        })),
        "AnyRequest": any_request,
        "VertexRequest": object(&[], json!({"instances": list(named("AnyRequest"))})),
        "LoadRequest": object(&["model_name", "url"], json!({"model_name": text, "url": text})),
        "AdapterRequest": object(&[], json!({
            "name": text, "src": text, "preload": of("boolean"), "pin": of("boolean"),
        })),
        "LoraRequest": object(&["lora_name"], json!({
            "lora_name": text, "lora_path": text, "load_inplace": of("boolean"),
        })),
        "Object": of("object"),
        "AnyAnswer": {"type": ["array", "object"]},
        "GenerateAnswer": {"anyOf": [named("Generated"), of("array")]},
        "TextTokens": list(json!({"anyOf": [named("TextToken"), list(of("object"))]})),
        "Parameters": object(&[], Map::from_iter(parameters)),
        "Message": object(&["role"], json!({
            "role": {"type": "string", "examples": ["user"]},
            "content": {"anyOf": [text, list(part), of("null")]},
            "reasoning": text,
            "reasoning_content": text,
            "tool_calls": list(named("ToolCall")),
            "tool_call_id": text,
        })),
        "ToolCall": object(&["function"], json!({
            "id": text,
            "type": {"const": "function"},
            "function": object(&["name"], json!({"name": text, "arguments": {"type": ["string", "object"]}})),
        })),
        "ResponseRequest": response_request(),
        "ChatRequest": openai("messages", json!({"messages": messages, "logprobs": of("boolean")})),
        "CompletionRequest": openai("prompt", json!({
            "prompt": {"anyOf": [text, list(of("string")), list(of("integer")), list(list(of("integer")))]},
            "logprobs": integer,
            "echo": of("boolean"),
        })),
        "EmbeddingRequest": object(&["input"], json!({
            "input": {"anyOf": [text, list(of("string"))]},
            "encoding_format": {"enum": ["float", "base64"]},
            "dimensions": integer,
            "model": text,
        })),
        "EmbedRequest": tei(&["inputs"], json!({
            "inputs": {"anyOf": [text, list(of("integer")), list(json!({"anyOf": [text, list(of("integer"))]}))], "examples": ["A text."]},
            "normalize": of("boolean"),
            "dimensions": integer,
            "prompt_name": text,
        })),
        "SimilarityRequest": object(&["inputs"], json!({
            "inputs": object(&["source_sentence", "sentences"], json!({"source_sentence": text, "sentences": list(of("string"))})),
            "parameters": tei(&[], json!({"prompt_name": text})),
        })),
        "RerankRequest": tei(&["query"], json!({
            "query": text,
            "texts": list(of("string")),
            "documents": list(json!({"type": ["string", "object"]})),
            "top_n": integer,
            "raw_scores": of("boolean"),
            "return_text": of("boolean"),
        })),
        "DecodeRequest": object(&["ids"], json!({
            "ids": list(json!({"anyOf": [integer, list(of("integer"))]})),
            "skip_special_tokens": of("boolean"),
        })),
        "AudioForm": object(&["file"], json!({
            "file": {"type": "string", "format": "binary"},
            "model": text, "language": text, "prompt": text,
            "temperature": of("number"),
            "response_format": {"enum": ["json", "text", "srt", "vtt", "verbose_json"]},
            "stream": of("boolean"),
        })),
        "Generated": object(&[], json!({
            "generated_text": {"anyOf": [text, list(of("object"))]},
            "reasoning": text,
            "tool_calls": list(named("ToolCall")),
            "details": named("Details"),
            "confidence_score": of("number"),
        })),
        "Details": object(&["finish_reason", "generated_tokens", "prefill", "tokens"], json!({
            "finish_reason": {"enum": ["length", "eos_token", "stop_sequence"]},
            "generated_tokens": integer,
            "seed": {"type": ["integer", "null"]},
            "prefill": tokens,
            "tokens": tokens,
            "best_of_sequences": list(named("Details")),
            "top_tokens": list(tokens.clone()),
        })),
        "Token": object(&["id", "text", "logprob"], json!({
            "id": integer,
            "text": text,
            "logprob": {"type": ["number", "null"]},
            "special": of("boolean"),
        })),
        "TextToken": object(&["id", "text", "start", "stop"], json!({
            "id": integer, "text": text, "start": integer, "stop": integer,
        })),
        "Error": object(&[], json!({
            "code": integer, "type": text, "message": text, "error": {"type": ["string", "object"]}, "error_type": text,
        })),
    })
}

fn tei(required: &[&str], mut properties: Value) -> Value {
    properties["truncate"] = of("boolean");
    properties["truncation_direction"] = json!({"enum": ["left", "right", "Left", "Right"]});
    object(required, properties)
}

fn response_request() -> Value {
    let kinds = ["message", "reasoning", "function_call", "function_call_output"];
    let texts = json!({"anyOf": [of("string"), list(object(&[], json!({"text": of("string")})))]});
    let mut item = json!({"type": {"enum": kinds}, "content": texts, "output": texts});
    ["role", "call_id", "name", "arguments"].iter().for_each(|key| item[key] = of("string"));
    let mut properties = json!({
        "input": {"anyOf": [of("string"), list(object(&[], item))], "examples": ["Name a colour."]},
        "model": of("string"),
        "instructions": of("string"),
        "max_output_tokens": Parameters::schema("max_new_tokens"),
        "text": object(&[], json!({"format": of("object")})),
        "reasoning": object(&[], json!({"effort": of("string")})),
        "truncation": {"enum": ["auto", "disabled"]},
        "stream": of("boolean"),
    });
    SAME_NAME.iter().for_each(|name| properties[name] = Parameters::schema(name).into());
    object(&["input"], properties)
}

fn openai(required: &str, mut properties: Value) -> Value {
    let same = SAME_NAME.iter().map(|&name| (name, name));
    for (theirs, ours) in RENAMED.iter().copied().chain(same) {
        properties[theirs] = Parameters::schema(ours).into();
    }
    properties["model"] = of("string");
    properties["stream"] = of("boolean");
    properties["stream_options"] = object(&[], json!({"include_usage": of("boolean")}));
    object(&[required], properties)
}
