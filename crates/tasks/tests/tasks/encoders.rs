//! The checkpoints of `tools/reference/saved_encoders.py`, as saved and with their files changed.

use std::fs;
use std::path::{Path, PathBuf};

use engine::{Float, Options, Requested};
use plimsoll_tasks::{LongInput, Settings, StartError};
use serde_json::{Value, json};
use store::{Repository, Source};
use tempfile::TempDir;

use crate::support::*;

const MODULE: &str = "sentence_bert_config.json";
const MODEL: &str = "config_sentence_transformers.json";
const EMBEDDINGS: &str = "sentence-embeddings";

fn fixture(name: &str) -> PathBuf {
    in_project("crates/tasks/tests/fixtures").join(name)
}

fn recorded(major: &str) -> Vec<Value> {
    let lines = fs::read_to_string(fixture(major).join("cases.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The last case of a task for a model, which is named like `5/bert`.
fn recorded_for(model: &str, task: &str) -> Value {
    let (major, name) = model.split_once('/').unwrap();
    recorded(major).into_iter().rfind(|case| case["model"] == name && case["task"] == task).unwrap()
}

fn open(folder: &Path) -> Repository {
    Repository::open(&Source { model: folder.display().to_string(), ..Source::default() }).unwrap()
}

fn load(repository: &Repository, settings: Settings) -> Result<Service, StartError> {
    let dtype = Some(Float::Float32);
    let requested = Requested { dtype, max_batch_total_tokens: Some(256), ..Requested::default() };
    let purpose = settings.purpose(repository);
    let facts = engine::Facts::read(repository)?;
    let options = Options { threads: Some(1), requested, purpose, facts, ..Options::default() };
    plimsoll_tasks::Service::start(
        plimsoll_tasks::Isolation::Thread,
        repository,
        &engine::prepare(repository.config(), &options)?,
        settings,
        |_, _| {},
    )
}

fn served(folder: &Path, name: &str) -> Service {
    load(&open(folder), task(name)).unwrap()
}

/// A copy of a model, in one of whose files these keys are set. Anything but an object is the
/// whole file.
fn changed(model: &str, file: &str, keys: Value) -> TempDir {
    let (original, copy) = (fixture(model), TempDir::new().unwrap());
    for name in store::files_below(&original).unwrap() {
        fs::create_dir_all(copy.path().join(&name).parent().unwrap()).unwrap();
        fs::copy(original.join(&name), copy.path().join(&name)).unwrap();
    }
    let path = copy.path().join(file);
    let saved = fs::read(&path).map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap());
    let content = match (saved, keys) {
        (Value::Object(saved), Value::Object(keys)) => saved.into_iter().chain(keys).collect(),
        (_, whole) => whole,
    };
    fs::write(path, content.to_string()).unwrap();
    copy
}

/// The same keys in the same order, and numbers that are close.
fn is_near(got: &Value, expected: &Value) -> bool {
    match (got, expected) {
        (Value::Array(got), Value::Array(expected)) => {
            got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| is_near(a, b))
        }
        (Value::Object(got), Value::Object(expected)) => {
            got.keys().eq(expected.keys())
                && got.values().zip(expected.values()).all(|(a, b)| is_near(a, b))
        }
        (Value::Number(got), Value::Number(expected)) if expected.is_f64() => {
            (got.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-4
        }
        _ => got == expected,
    }
}

#[track_caller]
fn assert_near(got: &Value, expected: &Value) {
    assert!(is_near(got, expected), "{got} is not {expected}");
}

async fn gives_the_recorded_answers(major: &str) {
    let mut faults = Vec::new();
    let cases = recorded(major);
    for cases in cases.chunk_by(|a, b| a["model"] == b["model"] && a["task"] == b["task"]) {
        let [model, name] = ["model", "task"].map(|key| cases[0][key].as_str().unwrap());
        let repository = open(&fixture(major).join(model));
        let service = load(&repository, task(name)).unwrap_or_else(|it| panic!("{model}: {it}"));
        for case in cases {
            let (got, expected) =
                (invoke(&service, case["request"].clone()).await, &case["response"]);
            if !is_near(&got, expected) {
                faults.push(format!("{model}, {name}: {got} is not {expected}"));
            }
        }
        faults.extend(repository.account().unused().iter().map(|it| format!("{model}: {it}")));
    }
    assert!(cases.len() > 60 && faults.is_empty(), "{}", faults.join("\n"));
}

#[tokio::test]
async fn what_version_4_saved_gives_its_answers() {
    gives_the_recorded_answers("4").await;
}

#[tokio::test]
async fn what_version_5_saved_gives_its_answers() {
    gives_the_recorded_answers("5").await;
}

#[test]
fn every_file_that_makes_a_vector_or_a_score_is_in_the_account() {
    for (model, name) in [
        ("5/st-residual", EMBEDDINGS),
        ("5/st-truncated", "feature-extraction"),
        ("5/st-old-layout", EMBEDDINGS),
        ("5/ce-identity", "sentence-ranking"),
    ] {
        let repository = open(&fixture(model));
        load(&repository, task(name)).unwrap();
        let mut files = repository.names().unwrap();
        // Beside a subfolder, it only states a version.
        files.retain(|file| repository.subfolder().is_empty() || file != "config.json");
        assert_eq!(repository.account().files(), files);
    }
}

#[test]
fn what_changes_the_answer_and_is_not_implemented_is_named() {
    let listed = |classes: &[&str]| {
        let module = |class| json!({"path": "", "type": format!("sentence_transformers.{class}")});
        classes.iter().map(module).collect::<Value>()
    };
    let pooler = json!({"text": {"method": "forward", "method_output_name": "pooler_output"}});
    let left = json!({"common": {"padding_side": "left"}});
    let dense = "2_Dense/config.json";
    for (file, keys, named) in [
        (MODULE, json!({"transformer_task": "fill-mask"}), "transformer_task"),
        (MODULE, json!({"modality_config": pooler}), "pooler_output"),
        (MODULE, json!({"modality_config": {"message": {}}}), "modality_config.message"),
        (MODULE, json!({"config_args": {"hidden_act": "relu"}}), "config_args.hidden_act"),
        (MODULE, json!({"model_kwargs": {"variant": "fp16"}}), "model_kwargs.variant"),
        (MODULE, json!({"processing_kwargs": left}), "common.padding_side"),
        (MODULE, json!({"tokenizer_name_or_path": "other"}), "tokenizer_name_or_path"),
        (MODEL, json!({"model_type": "OwnEncoder"}), "OwnEncoder"),
        (dense, json!({"module_input_name": "token_embeddings"}), "module_input_name"),
        (dense, json!({"activation_function": "own.Tanh"}), "own.Tanh"),
        ("modules.json", listed(&["Transformer", "WeightedLayerPooling"]), "WeightedLayerPooling"),
        ("modules.json", listed(&["Transformer", "models.Router"]), "Router"),
        ("modules.json", listed(&["Transformer", "Dense", "Pooling"]), "Dense as module 1"),
        ("modules.json", json!([{"path": "", "type": "own.Transformer"}]), "own.Transformer"),
    ] {
        let model = changed("5/st-residual", file, keys);
        let result = load(&open(model.path()), task(EMBEDDINGS));
        let Err(StartError::Lacking(why)) = result else { panic!("{named} is not lacked") };
        assert_mentions(why, &[file, named]);
    }
    let model = changed("5/ce-identity", MODEL, json!({"activation_fn": "torch.nn.Softplus"}));
    let result = load(&open(model.path()), task("sentence-ranking"));
    assert!(matches!(result, Err(StartError::Lacking(why)) if why.contains("Softplus")));
}

#[test]
fn a_mistake_in_the_files_is_named() {
    let bare = json!([{"path": "", "type": "sentence_transformers.models.Transformer"}]);
    for (file, keys, named) in [
        (MODEL, json!({"truncate_dim": 0}), "truncate_dim"),
        (MODEL, json!({"default_prompt_name": "other"}), "default_prompt_name"),
        (MODULE, json!({"max_seq_length": "long"}), "max_seq_length"),
        (MODULE, json!([]), "an object"),
        ("modules.json", json!([]), "1 to 32"),
        ("modules.json", bare, "no Pooling"),
    ] {
        let model = changed("5/st-residual", file, keys);
        let result = load(&open(model.path()), task(EMBEDDINGS));
        let Err(StartError::Model(problem)) = result else { panic!("{named} is no mistake") };
        assert_mentions(problem, &[file, named]);
    }
}

#[tokio::test]
async fn keys_that_change_nothing_stop_nothing() {
    let case = recorded_for("5/st-truncated", "sentence-similarity");
    let same = json!({"hidden_size": 6, "hidden_dropout_prob": 0.5, "trust_remote_code": true});
    let harmless = json!({"config_args": same, "model_args": {"torch_dtype": "float16"}});
    for (file, keys, unused) in [
        (MODULE, harmless, None),
        (MODULE, json!({"novel": 1}), Some("novel")),
        (MODEL, json!({"similarity_fn_name": "dot"}), Some("similarity_fn_name")),
        ("1_Pooling/config.json", json!({"novel": 1}), Some("novel")),
    ] {
        let model = changed("5/st-truncated", file, keys);
        let repository = open(model.path());
        let service = load(&repository, task("sentence-similarity")).unwrap();
        assert_near(&invoke(&service, case["request"].clone()).await, &case["response"]);
        let expected = unused.map(|key| format!("nothing uses `{key}` in {file}"));
        assert_eq!(repository.account().unused(), Vec::from_iter(expected));
    }
}

#[tokio::test]
async fn a_key_of_the_newer_version_is_obeyed_beside_older_files() {
    let case = recorded_for("4/st-layers", EMBEDDINGS);
    let model = changed("4/st-layers", MODEL, json!({"truncate_dim": 2}));
    let got = invoke(&served(model.path(), EMBEDDINGS), case["request"].clone()).await;
    let whole = &case["response"]["embeddings"][0];
    assert_near(&got["embeddings"][0], &json!([whole[0], whole[1]]));
}

#[tokio::test]
async fn openais_embeddings_refuse_a_long_text_unless_asked_to_cut() {
    let case = recorded_for("5/st-tokenizer-args", EMBEDDINGS);
    let texts: Vec<String> = serde_json::from_value(case["request"]["inputs"].clone()).unwrap();
    // The pipeline has one tokenizer, and the modules another.
    let repository = open(&fixture("5/st-tokenizer-args"));
    let usual = load(&repository, Settings::default()).unwrap();
    let error =
        answer(&usual, Route::Invocations, json!({"input": texts[1..]})).await.err().unwrap();
    assert_mentions(error, &["at most 12 tokens", "`input[0]`", "`long_input`"]);

    let cutting = Settings { long_input: LongInput::Truncate, ..Settings::default() };
    let cutting = load(&repository, cutting).unwrap();
    for (service, asked) in [(usual, Some("truncate")), (cutting, None)] {
        let embedded =
            answer(&service, Route::Invocations, json!({"input": texts, "long_input": asked}))
                .await
                .unwrap();
        assert_near(
            &json!(column(&parsed(&embedded)["data"], "embedding")),
            &case["response"]["embeddings"],
        );
        assert_mentions(&embedded.notices[0], &["truncated to 12"]);
    }
}

#[tokio::test]
async fn entities_are_found_in_windows_unless_the_text_is_to_be_cut() {
    let case = recorded_for("5/roberta-ner", "token-classification");
    let service = served(&fixture("5/roberta-ner"), "ner");
    let find = |parameters| invoke(&service, body(case["request"]["inputs"].clone(), parameters));
    assert_near(&find(json!({"aggregation_strategy": "simple"})).await, &case["response"]);

    let tokenizer = open(&fixture("5/roberta-ner")).tokenizer().unwrap();
    let text = case["request"]["inputs"].as_str().unwrap();
    let count = tokenizer.encode(text, false).unwrap().ids.len();
    assert!(count > 60);
    let all = find(json!({"ignore_labels": []})).await;
    assert_eq!(column(&all, "index"), Vec::from_iter(1..=count));
    let cut = find(json!({"ignore_labels": [], "long_input": "truncate"})).await;
    assert_eq!(column(&cut, "index"), Vec::from_iter(1..=30));
}

#[tokio::test]
async fn every_task_obeys_an_explicit_refusal() {
    let long = "the Work ".repeat(40);
    for (model, name, inputs) in [
        ("bert-ner", "token-classification", json!(long)),
        ("bert-qa", "question-answering", json!({"question": "a", "context": long})),
        ("bert-nli", "zero-shot-classification", json!(long)),
        ("bert", EMBEDDINGS, json!(long)),
        ("bert", "sentence-similarity", json!({"source_sentence": "a", "sentences": [long]})),
        ("ce-identity", "sentence-ranking", json!(["a", long])),
        ("ce-identity", "sentence-ranking", json!({"query": "a", "texts": [long]})),
    ] {
        let repository = open(&fixture("5").join(model));
        let [usual, strict] = [LongInput::Auto, LongInput::Refuse]
            .map(|long_input| load(&repository, Settings { long_input, ..task(name) }).unwrap());
        let ask = |service, long_input: Option<&str>| {
            let labels = (name == "zero-shot-classification").then_some("a");
            let parameters = json!({"long_input": long_input, "candidate_labels": labels});
            answer(service, Route::Invocations, body(inputs.clone(), parameters))
        };
        for (service, asked) in [(&usual, Some("refuse")), (&strict, None)] {
            assert_mentions(ask(service, asked).await.unwrap_err(), &["at most 32 tokens"]);
        }
        let answered = ask(&usual, None).await.unwrap();
        assert_eq!(ask(&strict, Some("auto")).await.unwrap().json, answered.json);
    }
}

#[tokio::test]
async fn a_conversation_that_may_not_be_cut_is_refused() {
    let service = start(&tiny("llama-2"), task("conversational"), Requested::default());
    let ask = |long_input| {
        let parameters = json!({"max_length": 20, "do_sample": false, "long_input": long_input});
        answer(&service, Route::Invocations, body(json!({"text": "a".repeat(40)}), parameters))
    };
    assert_eq!(ask("auto").await.unwrap().usage.input_tokens, 10);
    assert_mentions(ask("refuse").await.unwrap_err(), &["20"]);
}

#[tokio::test]
async fn entailment_is_found_in_either_map_of_labels() {
    let case = recorded_for("5/bert-nli", "zero-shot-classification");
    for label2id in [Value::Null, json!({"LABEL_0": 0, "LABEL_1": 1, "LABEL_2": 2})] {
        let model = changed("5/bert-nli", "config.json", json!({"label2id": label2id}));
        let service = served(model.path(), "zero-shot-classification");
        assert_near(&invoke(&service, case["request"].clone()).await, &case["response"]);
    }
}

#[tokio::test]
async fn labels_that_are_numbers_stay_numbers() {
    let numbered = json!({"id2label": {"0": 0, "1": 1, "2": 2}, "label2id": null});
    let case = recorded_for("4/bert-nli", "text-classification");
    let names = ["entailment", "neutral", "contradiction"];
    let number = |name: &Value| json!(names.iter().position(|it| name == it));
    let expected: Vec<_> = column(&case["response"][0], "label").iter().map(number).collect();
    let model = changed("4/bert-nli", "config.json", numbered.clone());
    let got = invoke(&served(model.path(), "text-classification"), case["request"].clone()).await;
    assert_eq!(column(&got[0], "label"), expected);

    let model = changed("4/bert-ner", "config.json", numbered);
    let service = served(model.path(), "ner");
    for (key, strategy) in [("entity", "none"), ("entity_group", "simple")] {
        let find = |ignored| {
            let parameters = json!({"aggregation_strategy": strategy, "ignore_labels": ignored});
            invoke(&service, body("the Work", parameters))
        };
        let labels = column(&find(json!([])).await, key);
        assert!(!labels.is_empty() && labels.iter().all(Value::is_u64), "{labels:?}");
        assert_eq!(find(json!([0, 1, 2])).await, json!([]));
    }
}

/// The values are those of transformers 4.51.3's pipelines.
#[tokio::test]
async fn blank_and_tiny_inputs_are_answered_as_the_pipelines_do() {
    let reader = served(&fixture("4/bert-qa"), "question-answering");
    let nothing = json!({"score": 0.0, "start": 0, "end": 0, "answer": ""});
    let word = json!({"score": 0.294164, "start": 0, "end": 1, "answer": "a"});
    for (context, expected) in [("  ", nothing.clone()), ("a", json!([word, nothing]))] {
        let inputs = json!({"question": "who?", "context": context});
        let body = json!({"inputs": inputs, "parameters": {"top_k": 3}});
        assert_near(&invoke(&reader, body).await, &expected);
    }

    let classifier = served(&fixture("4/roberta-nli"), "text-classification");
    for inputs in [json!([[["a cat", ""]]]), json!([{"text": "a cat", "text_pair": ""}])] {
        let expected = json!([{"label": "contradiction", "score": 0.696672}]);
        assert_near(&invoke(&classifier, json!({"inputs": inputs})).await, &expected);
    }

    let judge = served(&fixture("4/roberta-nli"), "zero-shot-classification");
    let body = json!({"inputs": "a cat", "parameters": {"candidate_labels": [1, 2.5, "a"]}});
    let scores = [0.344270, 0.331926, 0.323804];
    let expected = json!({"sequence": "a cat", "labels": [2.5, "a", 1], "scores": scores});
    assert_near(&invoke(&judge, body).await, &expected);
}
