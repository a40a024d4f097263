//! All about a model that decides its answers, by which a job knows whether it may go on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use engine::{Blueprint, Options};
use handler::{Files, Serving};
use serde_json::{Map, Value, json};
use tasks::Compat;

use crate::settings::Settings;
use crate::start::Prepared;

/// The files that are hashed with the weights, whether or not they are read. Stored progress holds
/// that hash, so this list cannot change.
const MODEL_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

/// The part of the identity that is known before the model is loaded, keyed by the names that a
/// message uses.
pub fn identity(
    prepared: &Prepared,
    blueprint: Option<&Blueprint>,
    settings: &Settings,
) -> Result<Value> {
    let Prepared { files, serving, tasks, .. } = prepared;
    let model = match (files.0.version(), blueprint) {
        (Some(version), _) => version,
        (None, Some(_)) => {
            let repository = files.repository()?;
            let mut paths = repository.checkpoint()?.files().to_vec();
            for name in MODEL_FILES {
                paths.extend(repository.file(name)?);
            }
            batch::fingerprint(&paths).context("cannot read the model")?
        }
        (None, None) => batch::fingerprint(&files.weights()?).context("cannot read the model")?,
    };
    let mut identity = match blueprint {
        Some(blueprint) => engine_identity(model, blueprint, tasks),
        None => {
            let dtype = settings.dtype.0.map(|float| float.to_string());
            json!({"the model": model, "--task": tasks.task, "--dtype": dtype})
        }
    };
    let usual = tasks::Settings { prefers_saved_task: false, ..tasks.clone() };
    if blueprint.is_some() && usual.purpose(&files.0) != tasks.purpose(&files.0) {
        identity["the inferred task"] = prepared.task().map(|task| task.to_string()).into();
    }
    for (name, adapter) in &tasks.adapters.opened {
        let read = adapter.account().files();
        let paths: Result<Vec<_>, _> =
            read.iter().filter_map(|file| adapter.file(file).transpose()).collect();
        let fingerprint = batch::fingerprint(&paths?).context("cannot read an adapter")?;
        identity[format!("the adapter {name}")] = fingerprint.into();
    }
    if let Some(script) = &serving.script {
        let sources = batch::fingerprint(&script.sources(files)?);
        identity["the handler"] = sources.context("cannot read the handler")?.into();
    }
    Ok(identity)
}

/// Whether a saved identity is that of a model which Python ran.
pub fn is_of_python(identity: &Map<String, Value>) -> bool {
    identity.contains_key("--dtype")
}

fn engine_identity(model: String, blueprint: &Blueprint, tasks: &tasks::Settings) -> Value {
    let limits = &blueprint.plan.limits;
    json!({
        "the model": model,
        "the precision": blueprint.plan.precision.to_string(),
        "--task": tasks.task,
        "the dialect": tasks.dialect(&blueprint.model).0.to_string(),
        // Stored progress has `refuse` for the default, which `details` tells apart.
        "--long-input": format!("{:?}", tasks.long_input).to_lowercase().replace("auto", "refuse"),
        "--max-input-tokens": limits.max_input_tokens,
        "--max-total-tokens": limits.max_total_tokens,
        "--max-inputs": tasks.max_inputs,
        "--max-best-of": tasks.max_best_of,
        "--max-stop-sequences": tasks.most_stops(false),
        "--max-top-n-tokens": tasks.most_top_tokens(false),
        "--disable-grammar-support": !tasks.grammar,
    })
}

/// The options under which a job keeps the lengths that it began with, if those were left to the
/// plan and this plan has others. A release may count memory differently, or allow longer inputs.
pub fn as_begun(
    begun: &Map<String, Value>,
    planned: &Blueprint,
    given: &Options,
) -> Option<Options> {
    let saved = |flag| Some(begun.get(flag)?.as_u64()? as usize);
    let lengths = [saved("--max-input-tokens")?, saved("--max-total-tokens")?];
    let limits = &planned.plan.limits;
    (lengths != [limits.max_input_tokens, limits.max_total_tokens]).then(|| {
        let mut options = given.clone();
        options.requested.max_input_tokens.get_or_insert(lengths[0]);
        options.requested.max_total_tokens.get_or_insert(lengths[1]);
        options
    })
}

/// Whether only loading the model shows which files count. A Hub model's commit stands for all of
/// its files, and of one that Python loads, `identity` has hashed all.
pub fn needs_start(files: &Files, serving: &Serving) -> bool {
    serving.is_planned() && files.0.version().is_none()
}

/// The rest of the identity: every other file that has been read, or that the handler may read, and
/// some settings.
pub fn details(
    files: &Files,
    serving: &Serving,
    tasks: &tasks::Settings,
) -> Result<Map<String, Value>> {
    let mut details = Map::new();
    let mut paths = Vec::new();
    if serving.is_planned() {
        let long_input = format!("{:?}", tasks.long_input).to_lowercase();
        details.insert("--long-input".into(), long_input.into());
        details.insert("--compat tgi".into(), (tasks.compat == Compat::Tgi).into());
        details.extend(
            tasks
                .sentences
                .describe()
                .map(|all| ("--pooling or a default prompt".into(), all.into())),
        );
        details.extend((tasks.compat == Compat::Tei).then(|| ("--compat tei".into(), true.into())));
        details.insert("--watermark-gamma".into(), tasks.watermark.gamma.into());
        details.insert("--watermark-delta".into(), tasks.watermark.delta.into());
    }
    let mut hashed = Vec::new();
    if needs_start(files, serving) {
        hashed = files.0.checkpoint()?.files().to_vec();
        // Python files are read only to look for hooks.
        for name in files.0.account().files().iter().filter(|name| !name.ends_with(".py")) {
            paths.extend(files.0.file(name)?.map(|path| (format!("the model's {name}"), path)));
        }
    }
    if let Some(script) = &serving.script {
        let named = |(name, path): (String, PathBuf)| (format!("the handler's {name}"), path);
        paths.extend(script.companions(files)?.into_iter().map(named));
    }
    for (name, path) in paths.into_iter().filter(|(_, path)| !hashed.contains(path)) {
        let fingerprint = batch::fingerprint(&[path]);
        details.insert(name.clone(), fingerprint.context(format!("cannot read {name}"))?.into());
    }
    Ok(details)
}
