//! What is decided at start-up: task, dialect and defaults.

use plimsoll_tasks::{Compat, Dialect, LongInput, Settings, Task};
use serde_json::{Value, json};

use crate::support::*;

/// A tiny model with keys changed in `config.json`, and this `generation_config.json` or none.
fn edited(model: &str, changes: Value, generation: Option<Value>, settings: Settings) -> Service {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(tiny(model)).unwrap().map(Result::unwrap) {
        if file.file_name() != "generation_config.json" {
            std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
    }
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(path, config.to_string()).unwrap();
    if let Some(generation) = generation {
        std::fs::write(folder.path().join("generation_config.json"), generation.to_string())
            .unwrap();
    }
    start(folder.path().to_str().unwrap(), settings, Default::default())
}

#[tokio::test]
async fn task_and_dialect_follow_the_settings_then_the_model() {
    let tgi_user = Settings { tgi_variables: true, ..task("fill-mask") };
    let insistent =
        Settings { tgi_variables: true, compat: Compat::Toolkit, ..Settings::default() };
    for (model, settings, task, dialect) in [
        ("bart", Settings::default(), Task::Text2Text, Dialect::Toolkit),
        ("gpt2", Settings::default(), Task::TextGeneration, Dialect::Tgi),
        ("gpt2", task("text-generation"), Task::TextGeneration, Dialect::Toolkit),
        ("t5", tgi_user, Task::Text2Text, Dialect::Tgi),
        ("falcon-7b-old", insistent, Task::TextGeneration, Dialect::Toolkit),
    ] {
        let service = start(&tiny(model), settings, Default::default());
        assert_eq!((&service.model.task, service.model.dialect), (&task, dialect));
        plimsoll_tasks::warm_up(&service).await.unwrap();
    }
}

#[test]
fn settings_that_cannot_work_stop_the_start() {
    let chunk = Settings { long_input: LongInput::Chunk, ..Settings::default() };
    for (settings, word) in [(task("fill-mask"), "fill-mask"), (chunk, "--long-input")] {
        let error = try_start(&tiny("t5"), settings, Default::default(), |_, _| {}).err().unwrap();
        assert_mentions(error, &[word, "--task"]);
    }
}

#[tokio::test]
async fn defaults_come_from_the_task_then_the_generation_file_or_else_the_configuration() {
    let legacy =
        json!({"max_length": 6, "task_specific_params": {"summarization": {"max_length": 4}}});
    let file = || Some(json!({"max_length": 9}));
    for (generation, name, route, length) in [
        (None, "text2text-generation", Route::Invocations, 5),
        (file(), "text2text-generation", Route::Invocations, 8),
        (Some(json!({})), "text2text-generation", Route::Invocations, 20),
        (file(), "summarization", Route::Invocations, 3),
        (file(), "summarization", Route::Generate, 319),
    ] {
        let service = edited("bart", legacy.clone(), generation, task(name));
        let usage = answer(&service, route, body("a", json!({}))).await.unwrap().usage;
        assert_eq!(usage.max_new_tokens, length, "{name}");
    }
}

#[tokio::test]
async fn falcons_first_uploads_end_at_the_tokenizers_end_token() {
    let falcon = edited("falcon-7b-old", json!({"eos_token_id": 2}), None, task("text-generation"));
    for (token, finish) in [("1", "eos_token"), ("2", "length")] {
        let parameters = json!({"logit_bias": {token: 100}, "max_new_tokens": 3, "details": true});
        assert_eq!(
            invoke(&falcon, body("a", parameters)).await[0]["details"]["finish_reason"],
            finish
        );
    }
}
