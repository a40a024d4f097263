use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use engine::{Float, Options, Requested};
use futures::TryStreamExt;
use plimsoll_tasks::{Isolation, Load, Notices, Priority, Settings, StartError, Update, Usage};
use serde_json::{Value, json};
use store::{Repository, Source};
use wire::{ApiError, Call, Content, Context, Format, Media, Reply, Updates};

pub type Service = Arc<plimsoll_tasks::Service>;

#[derive(Clone, Copy)]
pub enum Route {
    Invocations,
    Generate,
}

/// A whole answer, as JSON.
#[derive(Debug)]
pub struct Answer {
    pub json: String,
    pub usage: Usage,
    pub notices: Notices,
}

pub const FLAN_NAME: &str = "google/flan-t5-small";
pub const GPT2_NAME: &str = "openai-community/gpt2";
pub const SMOL_NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const T5_NAME: &str = "google-t5/t5-small";
pub const BART_NAME: &str = "facebook/bart-large-cnn";

pub static FLAN: LazyLock<Service> = LazyLock::new(|| serve(FLAN_NAME, "text2text-generation"));
pub static GPT2: LazyLock<Service> = LazyLock::new(|| serve(GPT2_NAME, "text-generation"));
pub static SMOL: LazyLock<Service> = LazyLock::new(|| serve(SMOL_NAME, "text-generation"));

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A random model whose tokens are single characters.
pub fn tiny(name: &str) -> String {
    in_project("tests/fixtures/tiny").join(name).display().to_string()
}

pub fn try_start(
    model: &str,
    settings: Settings,
    requested: Requested,
    on_step: impl FnMut(&Load, Duration) + Send + 'static,
) -> Result<Service, StartError> {
    let source = Source { model: model.into(), ..Source::default() };
    // Downloads block, which an async test's own thread may not.
    let start = move || {
        let repository = Repository::open(&source)?;
        let requested = Requested { dtype: Some(Float::Float32), ..requested };
        let facts = engine::Facts::read(&repository)?;
        let options = Options { threads: Some(1), requested, facts, ..Options::default() };
        let blueprint = engine::prepare(repository.config(), &options)?;
        plimsoll_tasks::Service::start(
            Isolation::Thread,
            &repository,
            &blueprint,
            settings,
            on_step,
        )
    };
    std::thread::spawn(start).join().unwrap()
}

pub fn start(model: &str, settings: Settings, requested: Requested) -> Service {
    try_start(model, settings, requested, |_, _| {}).unwrap()
}

pub fn task(name: &str) -> Settings {
    Settings { task: Some(name.into()), ..Settings::default() }
}

/// With a small cache, since several models are loaded at once.
pub fn serve(model: &str, name: &str) -> Service {
    let total = (model == SMOL_NAME).then_some(1024);
    let requested = Requested {
        max_total_tokens: total,
        max_batch_total_tokens: total.map(|_| 4096),
        ..Requested::default()
    };
    start(model, task(name), requested)
}

pub fn body(inputs: impl Into<Value>, parameters: Value) -> Value {
    json!({"inputs": inputs.into(), "parameters": parameters})
}

pub fn read(service: &Service, route: Route, body: Value) -> Result<Call, ApiError> {
    let context = Context {
        model: &service.model,
        model_id: "",
        defaults: &Default::default(),
        max_client_batch_size: None,
        headers: &Default::default(),
        format: Format::Json,
    };
    match route {
        Route::Invocations => wire::sagemaker::read(&context, body),
        Route::Generate => wire::tgi::generate(&context, body),
    }
}

pub async fn answer(service: &Service, route: Route, body: Value) -> Result<Answer, ApiError> {
    let written = read(service, route, body)?.write(service, Priority::Interactive).await?;
    let plimsoll_tasks::Summary { usage, notices } = written.summary;
    Ok(Answer { json: written.answer.value.into_json(), usage, notices })
}

pub async fn stream(service: &Service, route: Route, body: Value) -> Result<Updates, ApiError> {
    let call = wire::tgi::streamed(read(service, route, body)?)?;
    match Reply::to(service.budget.lease().hold(call), service, Media::JSON).await?.content {
        Content::Events(updates, _) => Ok(updates.value),
        Content::Whole(_) => panic!("the answer is no stream"),
    }
}

pub fn parsed(answer: &Answer) -> Value {
    serde_json::from_str(&answer.json).unwrap()
}

pub async fn invoke(service: &Service, body: Value) -> Value {
    parsed(&answer(service, Route::Invocations, body).await.unwrap())
}

pub async fn generate(service: &Service, body: Value) -> Value {
    parsed(&answer(service, Route::Generate, body).await.unwrap())
}

/// A stream's events. It must end with its usage.
pub async fn events(service: &Service, route: Route, body: Value) -> Vec<Value> {
    let mut updates: Vec<_> =
        stream(service, route, body).await.unwrap().try_collect().await.unwrap();
    let Some(Update::Done(usage)) = updates.pop() else { panic!("the stream did not end") };
    assert_eq!(usage.generated_tokens, updates.len());
    let parse = |update: Update<String>| match update {
        Update::Event(json) => serde_json::from_str(&json).unwrap(),
        Update::Done(_) => panic!("the stream ended twice"),
    };
    updates.into_iter().map(parse).collect()
}

/// The text that a client puts together from a stream's tokens.
pub fn joined(events: &[Value]) -> String {
    let tokens = events.iter().map(|event| &event["token"]);
    tokens.filter(|token| token["special"] == false).map(|t| t["text"].as_str().unwrap()).collect()
}

pub fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

pub fn column(rows: &Value, key: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} not all in: {text}");
}

/// What the reference answered, from `tests/cases`.
pub fn cases() -> Vec<Value> {
    let read = |name| std::fs::read_to_string(in_project("tests/cases").join(name)).unwrap();
    let lines = read("generation.jsonl") + &read("options.jsonl");
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn case(id: &str) -> Value {
    cases().into_iter().find(|case| case["id"] == id).unwrap()
}
