//! The container's variables: the settings that it was planned with, and those of `--env`.

use std::collections::BTreeMap;

use clap::ArgMatches;
use deploy::Variable;

use crate::settings::{Given, Group, Usage, field_of};

/// Settings that are about this machine, unless `--env` gives them.
const LOCAL: &[&str] = &["cache_dir", "offline", "max_unpacked_size", "python"];
/// SageMaker chooses these. It checks callers itself, and drops the header that has a key.
const DECIDED: &[&str] = &["host", "port", "platform", "api_key"];
/// These depend on where the container gets the model from.
const SOURCE: &[&str] =
    &["model", "models", "revision", "base_model", "lora_adapters", "draft_model", "hf_token"];

/// Those of `--env`. No message shows a value, or a wrong name, which may be a misplaced secret.
pub fn extra(matches: &ArgMatches) -> Result<BTreeMap<String, String>, Usage> {
    let read = |text: &String| {
        let (name, value) = text.split_once('=').map_or((&**text, None), |(n, v)| (n, Some(v)));
        let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let value = value.map(str::to_owned).or_else(|| std::env::var(name).ok());
        match value.filter(|_| is_name) {
            Some(value) => Ok((name.to_owned(), value)),
            None => Err(Usage(
                "--env takes NAME=VALUE, or the name of a variable that is set here; a name has \
                 letters, digits and _"
                    .into(),
            )),
        }
    };
    matches.get_many::<String>("env").into_iter().flatten().map(read).collect()
}

#[derive(Default)]
pub struct Variables(BTreeMap<String, Variable>);

impl Variables {
    /// `given` has been read with `extra` in its environment.
    pub fn new(given: &Given, extra: BTreeMap<String, String>) -> Self {
        let mut variables = Self::default();
        for choice in DECIDED.iter().filter_map(|field| given.choice(field)) {
            tracing::warn!("{} is not passed on: SageMaker sees to that", choice.origin);
        }
        for (name, value) in &extra {
            if field_of(name).is_none_or(|field| LOCAL.contains(&field) || field == "hf_token") {
                variables.hide(name, value);
            }
        }
        for it in given.export(Group::SERVING) {
            if [LOCAL, DECIDED, SOURCE].iter().any(|kept| kept.contains(&it.field)) {
                continue;
            }
            let flag = given.choice(it.field).filter(|choice| choice.origin.starts_with("--"));
            let is_asked_for =
                extra.contains_key(&it.name) || flag.is_some_and(|flag| flag.text == it.value);
            // A URL among the parameters is only text, and they change the answers.
            if it.is_secret && !is_asked_for && it.field != "parameters" {
                let name = &it.name;
                tracing::warn!(
                    "{name} is not passed on, since it holds a secret that whoever may describe the \
                     SageMaker model could read; --env {name} passes it"
                );
            } else {
                variables.insert(&it.name, &it.value, it.is_secret);
            }
        }
        variables
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|variable| variable.value.as_str())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.insert(name, value, false);
    }

    pub fn hide(&mut self, name: &str, value: &str) {
        self.insert(name, value, true);
    }

    fn insert(&mut self, name: &str, value: &str, is_secret: bool) {
        self.0.insert(name.into(), Variable { name: name.into(), value: value.into(), is_secret });
    }

    pub fn into_list(self) -> Vec<Variable> {
        self.0.into_values().collect()
    }
}
