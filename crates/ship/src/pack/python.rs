//! A model's Python, and the files that it needs, as far as its text shows.

use std::collections::HashSet;

use serde_json::Value;
use store::Repository;

use super::names;
use crate::Error;

/// The handlers that run if no setting names another, in order of preference.
pub const HANDLERS: [&str; 3] = ["code/inference.py", "code/inference/__init__.py", "handler.py"];
const HOOKS: [&str; 5] = ["model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn"];
const ENDPOINT_CLASS: &str = "EndpointHandler";
/// Like `config.json`, each may name classes of the model's own, under `auto_map`.
const CONFIGS: [&str; 4] = [
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];
/// transformers looks for these without being told.
const OWN_GENERATE: [&str; 2] = ["custom_generate/generate.py", "custom_generate/requirements.txt"];

pub fn is_code(name: &str) -> bool {
    name.starts_with("code/") || name.ends_with(".py") || OWN_GENERATE.contains(&name)
}

/// Whether it is a handler, or would be if a setting named it.
pub fn is_handler(name: &str, text: impl FnOnce() -> String) -> bool {
    let module = name.strip_suffix("/__init__.py").or(name.strip_suffix(".py"));
    match module.map(names::split) {
        Some(("code/", "inference")) => true,
        Some(("code/", _)) => {
            let text = text();
            HOOKS.iter().chain([&ENDPOINT_CLASS]).any(|hook| text.contains(hook))
        }
        // Other servers have a handler.py too.
        Some(("", _)) => text().contains(ENDPOINT_CLASS),
        _ => false,
    }
}

/// The files that would hold the classes which a model's configuration and `module_types` name.
pub fn classes(repository: &Repository, module_types: &[String]) -> Vec<String> {
    let mut classes = module_types.to_vec();
    classes.retain(|class| !class.starts_with("sentence_transformers."));
    let others = CONFIGS.iter().filter_map(|file| repository.json(file).ok().flatten());
    for config in others.chain([repository.config().clone()]) {
        add_texts(&config["auto_map"], &mut classes);
        let pipelines = config["custom_pipelines"].as_object().into_iter().flatten();
        pipelines.for_each(|(_, pipeline)| add_texts(&pipeline["impl"], &mut classes));
    }
    // Such as `owner/model--modeling.Model`.
    let file = |class: &String| {
        let (module, _) = class.rsplit("--").next()?.rsplit_once('.')?;
        let parts: Vec<_> = module.split('.').filter(|part| !part.is_empty()).collect();
        Some(format!("{}.py", parts.join("/")))
    };
    classes.iter().filter_map(file).chain(OWN_GENERATE.map(String::from)).collect()
}

fn add_texts(value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) => texts.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| add_texts(item, texts)),
        Value::Object(fields) => fields.values().for_each(|field| add_texts(field, texts)),
        _ => {}
    }
}

pub fn untrusted(repository: &Repository, what: &str, other_fix: &str) -> Error {
    Error::Failed(format!(
        "{} has {what}, and once it is packed, code from the Hub runs as your own; read it and give \
         --trust-remote-code{other_fix}",
        repository.name()
    ))
}

/// What some Python imports, and what it writes out in quotes.
#[derive(Default)]
pub struct Needs {
    imported: HashSet<String>,
    quoted: HashSet<String>,
}

impl Needs {
    /// Reads `entries`, and then those of `others` that they import.
    pub fn of<'a>(
        mut entries: Vec<&'a String>,
        mut others: Vec<&'a String>,
        text: impl Fn(&str) -> String,
    ) -> Self {
        let mut needs = Self::default();
        while let Some(name) = entries.pop() {
            let text = without_comments(&text(name));
            let imports = text.lines().filter(|line| line.contains("import"));
            let words = imports.flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
            needs.imported.extend(words.map(String::from));
            needs.quoted.extend(text.split(['"', '\'', '/']).map(String::from));
            entries.extend(others.extract_if(.., |other| needs.imports(other)));
        }
        needs
    }

    /// Whether the file `name` is imported. Importing a package counts for all its files.
    fn imports(&self, name: &str) -> bool {
        let module = name.trim_start_matches("code/").strip_suffix(".py");
        module.and_then(|it| it.split('/').next()).is_some_and(|top| self.imported.contains(top))
    }

    /// Whether the file `name` is imported, or named with all its folders, or part of a model in
    /// such a folder.
    pub fn include(&self, name: &str) -> bool {
        let (folder, file) = names::split(name);
        let is_named = file.contains('.') && self.quoted.contains(file);
        self.imports(name)
            || (folder.split_terminator('/').all(|part| self.quoted.contains(part))
                && (is_named || (!folder.is_empty() && names::is_in_a_model(file))))
    }
}

/// A comment may name the very file that must not be shipped.
fn without_comments(source: &str) -> String {
    let code = |line: &str| {
        let mut quote = None;
        let is_code = |&character: &char| {
            match quote {
                None if character == '#' => return false,
                None if matches!(character, '"' | '\'') => quote = Some(character),
                Some(open) if open == character => quote = None,
                _ => {}
            }
            true
        };
        line.chars().take_while(is_code).chain(['\n']).collect::<String>()
    };
    source.lines().map(code).collect()
}
