//! TGI's stream events, which either dialect can ask for.

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tasks::{Choice, Error, Event, Input, Leased, Parameters, Request, Streamed, Token, Update};

use crate::call::{Call, Events, Style};
use crate::toolkit::write::{beside_content, finish_reason};

#[derive(Serialize)]
struct StreamEvent<'a> {
    index: usize,
    token: &'a Token,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    top_tokens: &'a [Token],
    generated_text: Option<String>,
    #[serde(flatten)]
    message: Map<String, Value>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    choices: &'a [Choice],
    details: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence_score: Option<f64>,
}

/// Has a call for text answered with an event for each token.
pub fn streamed(mut call: Call) -> Result<Call, Error> {
    let (Request::Generate(request) | Request::Converse(_, request)) = &mut call.request else {
        return Ok(call);
    };
    let Parameters { num_return_sequences, return_tensors, details, confidence, .. } =
        request.parameters;
    if request.inputs.items.len().saturating_mul(num_return_sequences.unwrap_or(1)) != 1
        || return_tensors == Some(true)
    {
        return Err(Error::invalid("a stream must be of one input and one text")
            .fix("Send one input, without `num_return_sequences` or `return_tensors`."));
    }
    request.parameters.num_return_sequences = Some(1);
    let write = move |streamed: Streamed<Event>, echoes: Vec<Leased<Input>>| {
        let input_length = streamed.summary.usage.input_tokens;
        let json = move |Event { index, token, end, .. }| {
            let echo = if let Some(Input::Text(text)) = echoes.first().map(|it| &it.value) {
                text
            } else {
                ""
            };
            let end = end.as_ref();
            tasks::python_json::to_string(&StreamEvent {
                index,
                token: &token,
                top_tokens: &token.top,
                generated_text: end.map(|end| [echo, &end.text].concat()),
                message: end.map(|end| beside_content(&end.message)).unwrap_or_default(),
                choices: end.map_or(&[], |end| &end.choices),
                details: end.filter(|_| details == Some(true)).map(|end| {
                    json!({
                        "finish_reason": finish_reason(end.finish),
                        "generated_tokens": index,
                        "seed": end.seed,
                        "input_length": input_length,
                    })
                }),
                confidence_score: end
                    .filter(|_| confidence == Some(true))
                    .map(|end| end.confidence),
            })
        };
        streamed
            .updates
            .map_ok(move |update| match update {
                Update::Event(event) => Update::Event(json(event)),
                Update::Done(usage) => Update::Done(usage),
            })
            .boxed()
    };
    Ok(Call { stream: Some((Style::TGI, Events::Live(Box::new(write)))), ..call })
}
