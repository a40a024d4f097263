//! The places where a model's files name code for a library to import.
//!
//! The libraries are given a folder, and some trust any folder, even one that the Hub filled. Others
//! put a default in the place of what they do not trust, and so change the answer. Neither is left
//! to them. `auto_map` is: transformers obeys `trust_remote_code` there, for a folder too.

use serde_json::Value;

use crate::{Files, Runner, Settings, StartError};

/// sentence-transformers' files that may name a class, in the model's folder or in a module's.
const SENTENCE_FILES: &[&str] = &[
    "config.json",
    "config_sentence_transformers.json",
    "router_config.json",
    "sentence_albert_config.json",
    "sentence_bert_config.json",
    "sentence_camembert_config.json",
    "sentence_distilbert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
    "wordembedding_config.json",
];
const ACTIVATION_KEYS: &[&str] =
    &["activation_fn", "activation_function", "sbert_ce_default_activation_function"];
/// Where a diffusers component may come from: two libraries, and pipelines that diffusers holds.
const COMPONENT_LIBRARIES: &str = "diffusers transformers alt_diffusion deepfloyd_if kolors \
    latent_diffusion stable_diffusion stable_diffusion_safe wuerstchen";
/// A model has a handful.
const MOST_MODULES: usize = 256;

/// Code that a model names, and that is not its library's own.
struct Reference {
    file: String,
    name: String,
    /// One of sentence-transformers' modules, which in a local folder is as trusted as a handler.
    is_module: bool,
}

/// Whether the model's own files may be run.
pub(crate) fn covers(files: &Files, settings: &Settings) -> bool {
    settings.trust_remote_code || files.commit().is_none()
}

/// Fails if Python would be led to code that is not trusted.
pub(crate) fn require(
    files: &Files,
    runner: &Runner,
    settings: &Settings,
) -> Result<(), StartError> {
    let references = match runner {
        _ if settings.trust_remote_code => return Ok(()),
        Runner::Fallback { task, .. } => for_task(files, task)?,
        // A script may hand the folder to either library.
        Runner::Script if !covers(files, settings) => {
            sentence_code(files)?.into_iter().chain(diffusers_code(files)?).collect()
        }
        Runner::Script | Runner::Engine => return Ok(()),
    };
    // `owner/model--module.Class` is fetched from another repository.
    let is_local = |it: &Reference| it.is_module && !it.name.contains("--");
    let is_covered = covers(files, settings) && files.0.base().commit().is_none();
    match references.iter().find(|it| !(is_covered && is_local(it))) {
        None => Ok(()),
        Some(reference) => Err(StartError::Failed(format!(
            "{} has code of its own: {}, which runs only with trust; read it and set \
             --trust-remote-code (HF_TRUST_REMOTE_CODE)",
            files.name(),
            reference.describe()
        ))),
    }
}

/// A clause that names the first sentence-transformers module that is not the library's.
pub fn own_module(files: &Files, task: &str) -> Result<Option<String>, StartError> {
    Ok(for_task(files, task)?.iter().find(|it| it.is_module).map(Reference::describe))
}

impl Reference {
    fn new(file: &str, name: &str) -> Self {
        Self { file: file.into(), name: name.into(), is_module: false }
    }

    fn module(file: &str, name: &str) -> Option<Self> {
        let is_own = !is_class_in("sentence_transformers.", name);
        is_own.then(|| Self { is_module: true, ..Self::new(file, name) })
    }

    fn describe(&self) -> String {
        format!("{} names `{:.200}`", self.file, self.name)
    }
}

fn for_task(files: &Files, task: &str) -> Result<Vec<Reference>, StartError> {
    if task.starts_with("sentence-") {
        return sentence_code(files);
    } else if task == "text-to-image" {
        return diffusers_code(files);
    }
    let mut found = Vec::new();
    if let Some(pipeline) = files.config()["custom_pipelines"].get(task) {
        found.push(Reference::new("config.json", pipeline["impl"].as_str().unwrap_or(task)));
    }
    let texts = texts_in(files.config()).into_iter();
    let kernels = texts.filter(|(key, name)| is_kernel(key, name));
    found.extend(kernels.map(|(_, name)| Reference::new("config.json", name)));
    Ok(found)
}

fn sentence_code(files: &Files) -> Result<Vec<Reference>, StartError> {
    let (mut found, mut folders, mut next) = (Vec::new(), vec![String::new()], 0);
    while let Some(folder) = folders.get(next).cloned() {
        next += 1;
        // Each with the file that lists it, its class, and its folder.
        let mut modules = Vec::new();
        let file = format!("{folder}modules.json");
        for module in files.0.json(&file)?.unwrap_or_default().as_array().into_iter().flatten() {
            modules.push((file.clone(), module["type"].clone(), module["path"].clone()));
        }
        for name in SENTENCE_FILES {
            let file = format!("{folder}{name}");
            let config = files.0.json(&file)?.unwrap_or_default();
            // A router's modules.
            for (path, class) in config["types"].as_object().into_iter().flatten() {
                modules.push((file.clone(), class.clone(), path.as_str().into()));
            }
            found.extend(texts_in(&config).into_iter().filter_map(|it| named_by(&file, it)));
        }
        for (file, class, path) in modules {
            found.extend(class.as_str().and_then(|class| Reference::module(&file, class)));
            let path = path.as_str().unwrap_or_default().trim_start_matches("./");
            let inner = format!("{folder}{}/", path.trim_end_matches('/'));
            if !matches!(path, "" | ".") && !folders.contains(&inner) {
                folders.push(inner);
            }
        }
        if folders.len() > MOST_MODULES {
            let problem = format!("{} has over {MOST_MODULES} modules", files.name());
            return Err(StartError::Failed(format!("{problem}; mend its modules.json")));
        }
    }
    Ok(found)
}

fn named_by(file: &str, (key, name): (&str, &str)) -> Option<Reference> {
    // Without a dot, these keys hold the names of transformers' own activations and tokenizers.
    let is_import = name.contains('.');
    if key == "tokenizer_class" && is_import {
        return Reference::module(file, name);
    }
    let is_activation = is_import && ACTIVATION_KEYS.contains(&key);
    let is_foreign = (is_activation && !is_class_in("torch.nn.", name)) || is_kernel(key, name);
    is_foreign.then(|| Reference::new(file, name))
}

fn diffusers_code(files: &Files) -> Result<Vec<Reference>, StartError> {
    const INDEX: &str = "model_index.json";
    let (index, mut found) = (files.0.json(INDEX)?.unwrap_or_default(), Vec::new());
    for (component, entry) in index.as_object().into_iter().flatten() {
        // A component is `[library, class]`, and a custom pipeline is `[module, class]`.
        let (Some(library), Some(class)) = (entry[0].as_str(), entry[1].as_str()) else { continue };
        if component.starts_with('_') && component != "_class_name" {
            continue;
        }
        let is_known = COMPONENT_LIBRARIES.split_whitespace().any(|known| known == library);
        if component == "_class_name"
            || !is_known
            || files.0.has(&format!("{component}/{library}.py"))?
        {
            found.push(Reference::new(INDEX, &format!("{library}.{class}")));
        }
    }
    Ok(found)
}

/// transformers 5 fetches an `attn_implementation` of the form `owner/name` from the Hub.
fn is_kernel(key: &str, name: &str) -> bool {
    key.contains("_implementation") && name.contains('/')
}

/// A module or a function below `package` could be anything that the package imports.
fn is_class_in(package: &str, name: &str) -> bool {
    let is_plain = name.chars().all(|it| it.is_ascii_alphanumeric() || "._".contains(it));
    let is_class = |last: &str| last.starts_with(|first: char| first.is_ascii_uppercase());
    is_plain && name.starts_with(package) && name.rsplit('.').next().is_some_and(is_class)
}

/// Every string in the objects of `value`, with its key. The JSON reader limits their depth.
fn texts_in(value: &Value) -> Vec<(&str, &str)> {
    let mut texts = Vec::new();
    for (key, value) in value.as_object().into_iter().flatten() {
        match value {
            Value::String(text) => texts.push((key.as_str(), text.as_str())),
            // One implementation may be given for each part of a model.
            _ if key.contains("_implementation") => {
                texts.extend(texts_in(value).into_iter().map(|(_, text)| (key.as_str(), text)));
            }
            _ => texts.extend(texts_in(value)),
        }
    }
    texts
}
