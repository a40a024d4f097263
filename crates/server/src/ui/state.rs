//! What `/ui` is told each second: whether the server answers, and what it serves.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use wire::openapi::parameters_name;

use crate::app::{App, Models};
use crate::model::Model;
use crate::roster::Serves;

#[derive(Deserialize)]
pub struct Chosen {
    model: Option<String>,
}

pub type Choice = Result<Query<Chosen>, QueryRejection>;

#[derive(Default)]
pub struct Shown {
    /// The name of every model.
    names: Vec<String>,
    /// The one that was asked for, or else the first that generates, or else the first.
    pub model: Option<(String, Arc<Model>)>,
}

impl Shown {
    pub fn of(app: &App, choice: Choice) -> Self {
        let Ok(ready) = app.loaded() else { return Self::default() };
        let all = match &ready.models {
            Models::Many(registry) => registry.named(),
            models => models.all().into_iter().map(|it| (it.id.clone(), it)).collect(),
        };
        let wanted = choice.ok().and_then(|it| it.0.model);
        let named = all.iter().find(|(name, _)| Some(name) == wanted.as_ref());
        let generating = || all.iter().find(|(_, model)| Serves::TEXT.suits(model));
        let model = named.or_else(generating).or(all.first()).cloned();
        Self { names: all.into_iter().map(|(name, _)| name).collect(), model }
    }

    /// Changes whenever the page would be drawn differently, as after a restart with another model.
    pub fn stamp(&self) -> String {
        let mut hasher = DefaultHasher::new();
        if let Some((name, model)) = &self.model {
            let drawn = json!([name, model.task_name(), model.serving.to_string(), model.plan]);
            drawn.to_string().hash(&mut hasher);
        }
        format!("{:x}", hasher.finish())
    }

    pub fn state(&self, app: &App) -> Value {
        let layout = app.loaded().ok().map(|ready| match ready.models {
            Models::One(_) => "one",
            Models::Listed(_) => "listed",
            Models::Many(_) => "loadable",
        });
        let outage = || app.check(&self.model.as_ref()?.1).err();
        json!({
            "stamp": self.stamp(),
            "layout": layout,
            "problem": app.ready().err().or_else(outage).map(|error| error.message()),
            "needs_key": app.config.api_key.is_some(),
            "names": self.names,
            "model": self.model.as_ref().map(|(name, model)| describe(app, name, model)),
        })
    }
}

/// What only an engine knows is null without one.
fn describe(app: &App, name: &str, model: &Model) -> Value {
    let info = model.served.service().map(|service| &service.model);
    let adapters = info.iter().flat_map(|it| it.adapters.all()).map(|it| it.name.clone());
    // The page needs no key, so it is not told a default that is a text, which may be private.
    let preset = |(name, value): (&String, &Value)| {
        let is_plain = value.is_number() || value.is_boolean();
        (name.clone(), if is_plain { value.clone() } else { Value::Null })
    };
    json!({
        "name": name,
        "task": model.task_name(),
        "dialect": model.dialect().to_string(),
        "parameters_schema": model.task().as_ref().map(parameters_name),
        "presets": Map::from_iter(model.parameters.iter().map(preset)),
        "has_engine": info.is_some(),
        "has_script": model.serving.script.is_some(),
        "is_tei": app.config.is_tei && model.served.handler().is_none(),
        "has_chat_template": info.map(|it| it.tokenizer.chat_template().is_some()),
        "has_languages": info.map(|it| it.tokenizer.languages().next().is_some()),
        "mask_token": model.mask_token(),
        "max_output_tokens": info.map(|it| it.limits.max_output_tokens),
        "adapters": Vec::from_iter(adapters),
    })
}
