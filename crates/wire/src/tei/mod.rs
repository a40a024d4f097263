//! The routes of text-embeddings-inference, and vLLM's for ranking. Each reads its body into the inputs
//! and the parameters of an encoder task.

mod body;
mod write;

use serde_json::{Map, Value, json};
use tasks::parameters::value::FromJson;
use tasks::{Compat, Dialect, EncoderTask, ModelInfo, Purpose, Request, Spell, Task};

use self::body::Body;
pub use self::body::MAX_CLIENT_BATCH_SIZE;
pub(crate) use self::body::check_count;
use self::write::Shape;
use crate::call::{Call, Context};
use crate::error::{ApiError, Kind};
use crate::openai::is_from_hub_client;

/// Whether a body sent to `/` or `/invocations` has TEI's meaning. `InferenceClient` cannot read the
/// toolkit's answers for these tasks, so it gets TEI's unasked.
pub fn is_meant(context: &Context) -> bool {
    use EncoderTask::{Classify, Embed, Rank, Similarity, ZeroShot};
    let Task::Encoder(task) = context.model.task else { return false };
    match context.model.settings.compat {
        Compat::Tei => !context.model.task.takes_files(),
        _ => {
            matches!(task, Classify | Embed | Rank | Similarity | ZeroShot)
                && is_from_hub_client(context.headers)
        }
    }
}

/// What `/` is depends on the model, or where that could do several things on the body.
pub fn root(context: &Context, body: Value) -> Result<Call, ApiError> {
    let is_zero_shot = !body["parameters"]["candidate_labels"].is_null()
        || context.model.task == Task::Encoder(EncoderTask::ZeroShot);
    let read = match context.model.purpose {
        Purpose::Sequences if is_zero_shot => zero_shot,
        Purpose::Sequences if body["query"].is_null() && !body["inputs"].is_null() => predict,
        Purpose::Sequences if context.model.labels().len() > 1 => predict,
        Purpose::Sequences | Purpose::Verdicts => rerank,
        Purpose::Sparse => embed_sparse,
        _ if body["inputs"]["source_sentence"].is_string() => similarity,
        _ => embed,
    };
    read(context, body)
}

pub fn embed(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::Embed)?;
    let inputs = body.list("inputs")?;
    body.pass(&["normalize", "dimensions", "prompt_name"]);
    body.parameters.entry("normalize").or_insert(true.into());
    body.call(inputs.into(), Shape::Plain)
}

pub fn embed_all(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::Embed)?;
    let inputs = body.list("inputs")?;
    body.pass(&["prompt_name"]);
    body.parameters.insert("output_value".into(), "token_embeddings".into());
    body.call(inputs.into(), Shape::Plain)
}

pub fn embed_sparse(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::Sparse)?;
    let inputs = body.list("inputs")?;
    body.pass(&["prompt_name"]);
    body.call(inputs.into(), Shape::Plain)
}

pub fn similarity(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::Similarity)?;
    let inputs = body.required("inputs")?;
    if let Some(sentences) = inputs["sentences"].as_array() {
        body.check("inputs.sentences", sentences)?;
    }
    body.call(inputs, Shape::Plain)
}

/// TEI's body has `texts`, and vLLM's and Cohere's have `documents`.
pub fn rerank(context: &Context, body: Value) -> Result<Call, ApiError> {
    let is_vllm = !body["documents"].is_null();
    let mut body = Body::new(context, body, EncoderTask::Rank)?;
    let text = |mut text: Value| text.get_mut("text").map(Value::take).unwrap_or(text);
    let texts = Value::from_iter(
        body.list(if is_vllm { "documents" } else { "texts" })?.into_iter().map(text),
    );
    let query = body.required("query")?;
    body.check("query", std::slice::from_ref(&query))?;
    let shows_texts =
        body.take(if is_vllm { "return_documents" } else { "return_text" })?.unwrap_or(is_vllm);
    if let Some(count @ 1..) = body.take::<usize>("top_n")? {
        body.parameters.insert("top_k".into(), count.into());
    }
    body.pass(&["prompt_name"]);
    body.score_with("sigmoid")?;
    let inputs = [("query", query), ("texts", texts), ("return_documents", shows_texts.into())];
    let shape = if is_vllm { Shape::Results(context.model_id.into()) } else { Shape::Plain };
    body.call(inputs.into_iter().collect(), shape)
}

/// Two texts in a list are one pair, and a batch is a list of lists. `InferenceClient` wants a batch's
/// answer, and the pipeline's scores.
pub fn predict(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::Classify)?;
    let is_hub = is_from_hub_client(context.headers);
    let inputs = body.required("inputs")?;
    let is_batch = inputs[0].is_array() || inputs == json!([]);
    let inputs = match inputs {
        Value::Array(items) if is_batch => items,
        one => vec![one],
    };
    body.check("inputs", &inputs)?;
    let pair = |input: Value| {
        let texts = if let Value::Array(texts) = input { texts } else { vec![input] };
        if texts.len() > 2 {
            return Err(ApiError::invalid(format!(
                "an input must be a text or a pair. Given: {} texts",
                texts.len()
            ))
            .fix(r#"Send a batch as [["A"], ["B"], ["C"]]."#));
        }
        body.check("inputs", &texts)?;
        Ok(["text", "text_pair"].into_iter().zip(texts).collect())
    };
    let mut pairs: Vec<Value> = inputs.into_iter().map(pair).collect::<Result<_, _>>()?;
    body.parameters.entry("top_k").or_insert(Value::Null);
    if !is_hub || body.has("raw_scores") {
        body.score_with(if context.model.labels().len() == 1 { "sigmoid" } else { "softmax" })?;
    }
    body.call(if is_batch || is_hub { pairs.into() } else { pairs.remove(0) }, Shape::Plain)
}

/// `InferenceClient` reads the pipeline's answer until its version 1, and then a list of labels.
fn zero_shot(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::new(context, body, EncoderTask::ZeroShot)?;
    let agent = context.headers.get(http::header::USER_AGENT).and_then(|it| it.to_str().ok());
    let version = agent.and_then(|agent| agent.split_once("hf_hub/")).map(|parts| parts.1);
    let is_listed = version.is_some_and(|version| !version.starts_with("0."));
    let inputs = body.required("inputs")?;
    body.call(inputs, if is_listed { Shape::Plain } else { Shape::Pipeline })
}

pub fn tokenize(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::for_tokens(context, body)?;
    let text = |text| match text {
        Value::String(text) => Ok(text),
        _ => Err(ApiError::invalid("`inputs` must be a string or a list of strings")),
    };
    let texts = body.list("inputs")?.into_iter().map(text).collect::<Result<_, _>>()?;
    let adds_special_tokens = body.take("add_special_tokens")?.unwrap_or(true);
    let prompt_name = body.take("prompt_name")?;
    Ok(body.finish(
        Request::Spell(Spell::Tokenize { texts, adds_special_tokens, prompt_name }),
        Shape::Plain,
    ))
}

pub fn decode(context: &Context, body: Value) -> Result<Call, ApiError> {
    let mut body = Body::for_tokens(context, body)?;
    let lists = body
        .list("ids")?
        .iter()
        .map(|ids| Vec::from_json(ids).filter(|_| ids.is_array()))
        .collect::<Option<_>>();
    let lists = lists.ok_or_else(|| {
        ApiError::invalid("`ids` must be a list of token ids, or a list of such lists")
    })?;
    let skips_special_tokens = body.take("skip_special_tokens")?.unwrap_or(true);
    Ok(body.finish(Request::Spell(Spell::Decode { lists, skips_special_tokens }), Shape::Plain))
}

pub fn error_body(error: &ApiError) -> Value {
    let error_type = match error.kind {
        Kind::Empty => "Empty",
        Kind::Unsuited | Kind::Generation | Kind::WorkerDied | Kind::Deadline => "Backend",
        Kind::Overloaded { .. } => "Overloaded",
        Kind::Unavailable => "Unhealthy",
        _ => "Validation",
    };
    let mut body = error.body(Dialect::Tgi);
    if error.kind == Kind::Invalid {
        body["error"] = format!("Input validation error: {error}").into();
    }
    body["error_type"] = error_type.into();
    body
}

/// The fields of TEI's `/info` that TGI's lacks.
pub fn info(model: &ModelInfo, id: &str, dtype: &str) -> Value {
    let labels = || model.labels().iter().map(crate::table::cell).enumerate();
    let classifier = json!({
        "id2label": Map::from_iter(labels().map(|(id, label)| (id.to_string(), label.into()))),
        "label2id": Map::from_iter(labels().map(|(id, label)| (label, id.into()))),
    });
    let model_type = match (model.purpose, model.labels().len()) {
        (Purpose::Sequences, 2..) => json!({"classifier": classifier}),
        (Purpose::Sequences | Purpose::Verdicts, _) => json!({"reranker": classifier}),
        (Purpose::Features | Purpose::Sparse | Purpose::Contrastive, _) => {
            json!({"embedding": {"pooling": model.pooling()}})
        }
        _ => return Value::Null,
    };
    json!({
        "model_dtype": dtype,
        "served_model_name": id,
        "model_type": model_type,
        "max_input_length": model.sentence_length(),
        "max_batch_tokens": model.limits.max_batch_prefill_tokens,
        "max_batch_requests": model.limits.max_batch_size,
        "auto_truncate": model.settings.long_input != tasks::LongInput::Refuse,
        "tokenization_workers": model.settings.validation_workers,
    })
}
