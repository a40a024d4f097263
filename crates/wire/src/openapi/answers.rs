//! The shapes of answers and errors.

use serde_json::{Value, json};
use tasks::parameters::value::{list_of as list, typed as of};

use super::schema::{about, named, object, with_example};

pub(super) fn schemas() -> Value {
    let (text, integer) = (of("string"), of("integer"));
    let tokens = list(named("Token"));
    let error = object(
        &[],
        json!({
            "code": about(of("integer"), "The HTTP status."),
            "type": about(of("string"), "The toolkit's name for the kind of error."),
            "message": about(of("string"), "The value, the limit and the fix."),
            "error": about(json!({"type": ["string", "object"]}), "TGI's text, or OpenAI's object."),
            "error_type": about(of("string"), "TGI's name for the kind of error."),
        }),
    );
    let message = "`inputs` is missing. Send {\"inputs\": \"TEXT\"}.";
    json!({
        "Object": of("object"),
        "AnyAnswer": about(json!({"type": ["array", "object"]}), "Its shape depends on the task."),
        "GenerateAnswer": with_example(
            json!({"anyOf": [named("Generated"), of("array")]}),
            json!({"generated_text": " She is due in Oslo on Friday."}),
        ),
        "TextTokens": list(json!({"anyOf": [named("TextToken"), list(of("object"))]})),
        "Generated": object(&[], json!({
            "generated_text": about(
                json!({"anyOf": [text, list(of("object"))]}),
                "The answer. With `return_full_text`, the input comes first.",
            ),
            "reasoning": text,
            "tool_calls": list(named("ToolCall")),
            "choices": about(
                list(object(&["label", "score"], json!({"label": text, "score": of("number")}))),
                "The request's `choices`, likeliest first. The scores sum to one.",
            ),
            "details": named("Details"),
            "confidence_score": about(of("number"), "The product of the tokens' probabilities."),
        })),
        "Details": object(&["finish_reason", "generated_tokens", "prefill", "tokens"], json!({
            "finish_reason": {"enum": ["length", "eos_token", "stop_sequence"]},
            "generated_tokens": integer,
            "seed": about(json!({"type": ["integer", "null"]}), "Repeats the sample."),
            "prefill": about(tokens.clone(), "The prompt's tokens, with `decoder_input_details`."),
            "tokens": tokens,
            "best_of_sequences": list(named("Details")),
            "top_tokens": list(tokens.clone()),
        })),
        "Token": object(&["id", "text", "logprob"], json!({
            "id": integer,
            "text": text,
            "logprob": {"type": ["number", "null"]},
            "special": about(of("boolean"), "Whether it is left out of the text."),
        })),
        "TextToken": object(&["id", "text", "start", "stop"], json!({
            "id": integer, "text": text, "start": integer, "stop": integer,
        })),
        "Error": with_example(error, json!({
            "code": 400, "type": "InternalServerException", "message": message, "error": message, "error_type": "validation",
        })),
    })
}
