//! The models of `--models`, and which of them a request is for.

use std::sync::Arc;

use axum::http::HeaderMap;
use engine::{JointPlan, Purpose};
use serde_json::Value;
use tasks::ModelInfo;
use wire::sagemaker::CUSTOM_ATTRIBUTES;
use wire::text::excerpt;
use wire::{ApiError, Kind};

use crate::admission::{Places, Traffic};
use crate::hints::Hints;
use crate::model::Model;
use crate::observe::Metrics;

pub const TARGET_MODEL: &str = "x-amzn-sagemaker-target-model";
/// Names a model in the one header that SageMaker passes on to any endpoint.
const MODEL_ATTRIBUTE: &str = "model=";
/// What Hugging Face's clients send as `model` when their user gives none.
const PLACEHOLDERS: [&str; 3] = ["", "tgi", "dummy"];
const SHOWN_BYTES: usize = 80;

/// A model that has started, with what the server needs to give it a queue of its own.
pub struct Listed {
    pub name: String,
    pub model: Model,
    pub places: Places,
    pub metrics: Metrics,
}

pub struct Member {
    /// Its `id` is its name.
    pub model: Arc<Model>,
    /// The Hub id or the folder.
    pub source: String,
    pub traffic: Arc<Traffic>,
}

pub struct Roster {
    /// In the order of the file. There is at least one.
    pub members: Vec<Member>,
    pub plan: JointPlan,
}

/// Among a request's extensions: the models that its route is for.
#[derive(Clone, Copy)]
pub struct Serves(fn(&ModelInfo) -> bool);

impl Serves {
    pub const TEXT: Self = Self(|model| model.purpose == Purpose::Generation);
    pub const EMBEDDINGS: Self = Self(|model| model.task.embeds());
    pub const SPARSE: Self = Self(|model| model.purpose == Purpose::Sparse);
    pub const RANKS: Self =
        Self(|model| model.purpose.serves(Purpose::Verdicts) && model.labels().len() < 2);
    pub const SPEECH: Self = Self(|model| model.purpose == Purpose::Transcription);

    pub fn suits(self, model: &Model) -> bool {
        model.served.service().is_some_and(|service| self.0(&service.model))
    }
}

impl Roster {
    pub fn new(models: Vec<Listed>, plan: JointPlan) -> Self {
        let member = |Listed { name, mut model, places, metrics }| {
            let source = std::mem::replace(&mut model.id, name);
            let traffic = Traffic::new(places, Some(&model), metrics);
            Member { model: Arc::new(model), source, traffic }
        };
        Self { members: models.into_iter().map(member).collect(), plan }
    }

    pub fn get(&self, name: &str) -> Result<&Member, ApiError> {
        self.members.iter().find(|member| member.model.id == name).ok_or_else(|| {
            ApiError::new(
                Kind::NoModel,
                format!("no model is named {:?}", excerpt(name, SHOWN_BYTES)),
            )
            .fix(format!("The models are {}.", names(&self.members)))
            .logged_as("no model has that name")
        })
    }

    /// The model that the path, the headers and the body agree on, or else the only one that suits
    /// the route.
    pub fn choose(
        &self,
        in_path: Option<&str>,
        headers: &HeaderMap,
        body: Result<Hints, ApiError>,
        serves: Option<Serves>,
    ) -> Result<&Member, ApiError> {
        let mut named = self.named_outside(in_path, headers)?;
        // Once the model is named, the body may hold anything that this model can read.
        let is_named = !named.is_empty();
        let hints = match body {
            Err(error) if is_named && error.kind == Kind::Malformed => Hints::default(),
            other => other?,
        };
        for name in &hints.names {
            let owners = self.owners(name, &named);
            if owners.is_empty() && !is_named && !PLACEHOLDERS.contains(&name.as_str()) {
                self.get(name)?;
            }
            named.extend(owners);
        }
        let serves = serves.or(hints.wants_text.then_some(Serves::TEXT));
        self.settle(&named, "this request", |model| serves.is_none_or(|it| it.suits(model)))
    }

    /// The model whose adapters a request is about.
    pub fn with_adapters(&self, headers: &HeaderMap) -> Result<&Member, ApiError> {
        let has_slots =
            |model: &Model| model.served.service().is_some_and(|it| it.model.adapters.has_slots());
        self.settle(&self.named_outside(None, headers)?, "adapters", has_slots)
    }

    fn named_outside(
        &self,
        in_path: Option<&str>,
        headers: &HeaderMap,
    ) -> Result<Vec<&Member>, ApiError> {
        let text = |name| headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes()));
        let (target, attributes) = (text(TARGET_MODEL), text(CUSTOM_ATTRIBUTES));
        let attributes = attributes.iter().flat_map(|all| all.split([';', ',']));
        let attributes = attributes.filter_map(|it| it.trim().strip_prefix(MODEL_ATTRIBUTE));
        let names = in_path.into_iter().chain(target.as_deref()).chain(attributes);
        names.map(|name| self.get(name)).collect()
    }

    /// The model of that name, or else those that have an adapter of that name. One of those that
    /// is `named` already hides the others.
    fn owners<'a>(&'a self, name: &str, named: &[&'a Member]) -> Vec<&'a Member> {
        let has_adapter = |member: &&Member| {
            member.model.served.service().is_some_and(|it| it.model.adapters.is_meant(name))
        };
        let own = self.members.iter().find(|member| member.model.id == name);
        match own.or_else(|| named.iter().copied().find(has_adapter)) {
            Some(member) => vec![member],
            None => self.members.iter().filter(has_adapter).collect(),
        }
    }

    /// The one model that is `named`, or with none, the one that `suits` the `purpose`.
    fn settle<'a>(
        &'a self,
        named: &[&'a Member],
        purpose: &str,
        suits: impl Fn(&Model) -> bool,
    ) -> Result<&'a Member, ApiError> {
        let is_named = |member: &Member| named.iter().any(|it| it.model.id == member.model.id);
        let is_meant = |member: &&Member| {
            if named.is_empty() { suits(&member.model) } else { is_named(member) }
        };
        let meant: Vec<_> = self.members.iter().filter(is_meant).collect();
        let listed = || names(meant.iter().copied());
        Err(match meant[..] {
            [only] => return Ok(only),
            [] => ApiError::new(Kind::NoModel, format!("no model here is for {purpose}"))
                .fix(format!("/info describes {}.", names(&self.members))),
            _ if named.is_empty() => {
                ApiError::new(Kind::Malformed, format!("{purpose} could be for {}", listed())).fix(
                    "Name one: as `model` in a JSON body, or as `model=NAME` in the header \
                     X-Amzn-SageMaker-Custom-Attributes.",
                )
            }
            _ => ApiError::new(Kind::Malformed, format!("the request names {}", listed()))
                .fix("Send a request for each model, and choose its adapter with `adapter_id`."),
        })
    }
}

/// Whether a body's `model` did no more than choose this one.
pub fn only_chooses(value: &Value, model: &Model) -> bool {
    value.as_str().is_some_and(|name| name == model.id || PLACEHOLDERS.contains(&name))
}

fn names<'a>(members: impl IntoIterator<Item = &'a Member>) -> String {
    let names: Vec<_> = members.into_iter().map(|it| format!("`{}`", it.model.id)).collect();
    names.join(", ")
}
