//! Asking Python whether the fallback could load a model, before any weight is fetched.

use serde_json::{Value, json};
use store::{Major, Repository};

use crate::{Files, Imported, Runner, Script, Serving, Settings, StartError};

/// Fails as a start on this machine would, where [`Imported::probe`] asks the same. It blocks,
/// reads no weights, and runs neither the model's code nor its script.
///
/// It passes a model that the fallback does not serve, and one whose `requirements.txt` may yet
/// bring what is lacking.
pub fn probe_fallback(
    files: &Files,
    serving: &Serving,
    settings: &Settings,
) -> Result<(), StartError> {
    let Runner::Fallback { task, .. } = &serving.runner else { return Ok(()) };
    if files.commit().is_none() && files.0.has(Script::requirements(serving.script.as_ref()))? {
        return Ok(());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| StartError::Failed(error.to_string()))?;
    runtime.block_on(async {
        let purpose = "the fallback needs it, with torch and transformers";
        Imported::start(files, None, settings.clone(), purpose).await?.probe(files, task).await
    })
}

/// The major version of each library that saved the model. The load reports a broken file.
pub(crate) fn saved_by(files: &Files) -> Value {
    let json = |within: &Repository, file| within.json(file).ok().flatten().unwrap_or_default();
    let tokenizer = json(&files.0.transformer(), "tokenizer_config.json");
    // It is never older than that of `config.json`.
    let transformers = match Major::of_tokenizer(files.config(), &tokenizer) {
        Major::Four => 4,
        Major::Five => 5,
    };
    let sentences = json(&files.0, "config_sentence_transformers.json");
    let version = sentences["__version__"]["sentence_transformers"].as_str();
    let sentences = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    json!({"transformers": transformers, "sentence_transformers": sentences})
}
