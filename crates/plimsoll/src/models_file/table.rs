//! One model's table, read as its settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use toml::{Table, Value};

use crate::model::ModelSettings;
use crate::secrets::mask_value;
use crate::settings::{Choice, Device, Given, Settings, Usage, field_of_key};

const NAME_BYTES: usize = 128;
/// Once a model is packed, its own folder stands for these. `python` is a path of this machine.
const LEFT_BEHIND: [&str; 6] =
    ["model", "revision", "base_model", "lora_adapters", "draft_model", "python"];

pub struct Entry {
    pub name: String,
    /// The table's keys, over the command's flags and variables. Paths are absolute.
    pub settings: Settings,
    pub given: Given,
    /// The table's own values, by field.
    own: BTreeMap<&'static str, Value>,
}

impl Entry {
    /// Relative paths start at `folder`.
    pub fn new(name: String, table: Table, folder: &Path, defaults: &Given) -> Result<Self, Usage> {
        check_name(&name)?;
        let mut own = BTreeMap::new();
        let mut choices = Vec::new();
        for (key, value) in table {
            let origin = format!("`{}` in [{name}]", key.escape_debug());
            let refuse = |problem: &str| Usage(format!("{origin} {problem}"));
            let field = field_of_key(&key).map_err(|problem| match &value {
                Value::Table(inner) if inner.contains_key("model") => refuse(&format!(
                    "is a table within it; write a name that has a dot in quotes, as [{:?}]",
                    format!("{name}.{key}")
                )),
                _ => refuse(&problem),
            })?;
            let text = as_flag(field, &value).map_err(refuse)?;
            if own.insert(field, value).is_some() {
                return Err(refuse("is given twice, in two spellings; remove one"));
            }
            choices.push((field, Choice { origin, text }));
        }
        if !own.contains_key("model") {
            return Err(Usage(format!("[{name}] has no `model`; give a Hub id or a path")));
        }
        let given = defaults.with(choices);
        let mut entry = Self { name, settings: Settings::read(&given)?, given, own };
        if entry.has_own("device") && matches!(entry.settings.device, Device::Emulated(_)) {
            let origin = entry.given.origin("device");
            return Err(Usage(format!("{origin} cannot add GPUs; give them to the command")));
        }
        entry.anchor_paths(folder)?;
        Ok(entry)
    }

    /// Whether the table sets a field, and does not just inherit it.
    pub fn has_own(&self, field: &str) -> bool {
        self.own.contains_key(field)
    }

    pub fn model_settings(&self) -> anyhow::Result<ModelSettings> {
        ModelSettings::for_any_machine(&self.settings, &self.given)
    }

    /// Does something for this model, which its errors and its lines of the log then name.
    pub fn within<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let span = tracing::error_span!("model", name = self.name);
        span.in_scope(work).with_context(|| format!("the model `{}`", self.name))
    }

    /// Where the model goes when it is packed, with a slash at the end.
    pub fn folder(&self) -> String {
        format!("models/{}/", self.name.replace(['/', ':'], "--"))
    }

    pub(super) fn table_when_packed(&self) -> Table {
        let kept = self.own.iter().filter(|(field, _)| !LEFT_BEHIND.contains(field));
        let kept = kept.map(|(field, value)| (field.replace('_', "-"), value.clone()));
        let model = format!("./{}", self.folder().trim_end_matches('/'));
        [("model".into(), model.into())].into_iter().chain(kept).collect()
    }

    fn anchor_paths(&mut self, folder: &Path) -> Result<(), Usage> {
        let Settings { model, base_model, lora_adapters, draft_model, handler, python, .. } =
            &mut self.settings;
        let adapters = lora_adapters.iter_mut().flatten().map(|(_, at)| ("lora_adapters", at));
        let paths = [("model", model)]
            .into_iter()
            .chain(base_model.as_mut().map(|it| ("base_model", it)))
            .chain(adapters)
            .chain(draft_model.as_mut().map(|it| ("draft_model", it)))
            .chain(handler.as_mut().filter(|it| *it != "none").map(|it| ("handler", it)))
            .chain(python.contains('/').then_some(("python", python)));
        for (field, text) in paths.filter(|(field, _)| self.own.contains_key(field)) {
            let beside: PathBuf = folder.join(&text).components().collect();
            if beside.exists() || text.starts_with('.') {
                *text = beside.to_string_lossy().into();
            } else if Path::new(text).exists() {
                // It would win over the Hub's model of that name.
                return Err(Usage(format!(
                    "{} is `{}`, which is in the working folder, but paths start at {}; mend it",
                    self.given.origin(field),
                    mask_value(text),
                    folder.display()
                )));
            }
        }
        Ok(())
    }
}

/// A name goes into headers, addresses, metrics and the names of folders.
fn check_name(name: &str) -> Result<(), Usage> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-/:".contains(it);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if starts_well && name.len() <= NAME_BYTES && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Usage(format!(
        "{name:?} cannot be a model's name; use up to {NAME_BYTES} ASCII letters, digits and \
         . _ - / :, and begin with a letter or digit"
    )))
}

/// A value as its flag would be given. The error continues a sentence about the key.
fn as_flag(field: &str, value: &Value) -> Result<String, &'static str> {
    let adapters = |items: Option<Vec<String>>| {
        let items = items.filter(|items| !items.iter().any(|item| item.contains(',')));
        items.map(|items| items.join(",")).ok_or("takes strings that have no comma")
    };
    match (field, value) {
        (_, Value::String(text)) if text.trim().is_empty() => Err("is empty; remove it"),
        (_, Value::String(text)) => Ok(text.clone()),
        (_, Value::Integer(_) | Value::Float(_) | Value::Boolean(_)) => Ok(value.to_string()),
        ("parameters", Value::Table(_)) if is_json(value) => {
            Ok(serde_json::json!(value).to_string())
        }
        ("parameters", _) => Err("takes a table without dates, nan or inf"),
        ("lora_adapters", Value::Array(items)) => {
            adapters(items.iter().map(|item| item.as_str().map(String::from)).collect())
        }
        ("lora_adapters", Value::Table(items)) => adapters(
            items.iter().map(|(name, at)| Some(format!("{name}={}", at.as_str()?))).collect(),
        ),
        _ => Err("takes a string, a number, or true or false"),
    }
}

fn is_json(value: &Value) -> bool {
    match value {
        Value::Datetime(_) => false,
        Value::Float(number) => number.is_finite(),
        Value::Array(items) => items.iter().all(is_json),
        Value::Table(items) => items.values().all(is_json),
        Value::String(_) | Value::Integer(_) | Value::Boolean(_) => true,
    }
}
