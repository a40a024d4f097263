//! What is deployed, and how it is doing.

use serde::Serialize;
use serde_json::Value;

use crate::api::{Api, Called, Cause};
use crate::resource::{Kind, Resource, files_of};
use crate::revisions::Revisions;
use crate::scaling::Scalable;
use crate::{Error, Name, Result};

/// An endpoint or a job; or what is left of one.
#[derive(Default, Serialize)]
pub struct Status {
    pub name: String,
    /// `real-time`, `asynchronous`, `serverless` or `job`.
    pub kind: Option<&'static str>,
    /// SageMaker's word, or `Removed`.
    pub status: String,
    pub instance: Option<String>,
    /// The instances that are charged for now.
    pub count: Option<u64>,
    pub min_count: Option<u32>,
    pub max_count: Option<u32>,
    /// A Hub id, or files on S3.
    pub model: Option<String>,
    pub image: Option<String>,
    pub configuration: Option<String>,
    /// The configuration that an update is starting.
    pub pending_configuration: Option<String>,
    /// Why it, or its last update, failed.
    pub failure: Option<String>,
    /// Configurations and models that were made for it, and that it does not use.
    pub leftovers: Vec<String>,
}

/// The calls that [`status`] begins with.
pub fn preview_status(name: Option<&Name>) -> String {
    let call = |kind: Kind| name.map_or(kind.listing(None), |name| kind.call("Describe", name));
    format!(
        "{}\n{}\n# Then each one's configuration, model and autoscaling are described\n",
        call(Kind::Endpoint),
        call(Kind::Job)
    )
}

/// The endpoint or job of this name; or else every endpoint and running job that `deploy` made.
pub fn status(name: Option<&Name>) -> Result<Vec<Status>> {
    let api = &Api::new(Vec::new())?;
    let mut found = Vec::new();
    for kind in [Kind::Endpoint, Kind::Job] {
        match of_kind(api, kind, name) {
            // Whoever only makes endpoints may have no right to ask about jobs.
            Err(refusal) if kind == Kind::Job && refusal.cause == Cause::Denied => {
                tracing::warn!("{refusal}")
            }
            some => found.extend(some?),
        }
    }
    let Some(name) = name else { return Ok(found) };
    let pending =
        found.iter().flat_map(|it| [&it.configuration, &it.pending_configuration]).flatten();
    // We give a configuration and its model one name, and a running job's model has the job's.
    let running = found.iter().filter(|it| it.status == "InProgress").map(|it| &it.name);
    let used = Vec::from_iter(pending.chain(running).map(String::as_str));
    let describe = |(resource, description): &(Resource, Value)| match files_of(description) {
        Some(url) => format!("{resource}, with its files at {}", api.quote(url)),
        None => resource.to_string(),
    };
    let revisions = Revisions::find(api, name)?.ours;
    let leftovers = Vec::from_iter(
        revisions.iter().filter(|(it, _)| !used.contains(&it.name.as_str())).map(describe),
    );
    if found.is_empty() && leftovers.is_empty() {
        return Err(Error(format!(
            "there is no endpoint or job named {name} in {}; check the name and --region",
            api.region
        )));
    } else if found.is_empty() {
        found.push(Status {
            name: name.to_string(),
            status: "Removed".into(),
            ..Status::default()
        });
    }
    found[0].leftovers = leftovers;
    Ok(found)
}

fn of_kind(api: &Api, kind: Kind, name: Option<&Name>) -> Called<Vec<Status>> {
    let resources = match name {
        Some(name) => vec![kind.named(api, name)],
        None => kind.list(api, None)?,
    };
    let mut found = Vec::new();
    for resource in &resources {
        if let Some(description) = resource.describe()?
            && (name.is_some() || resource.tags(&description)?.owner().is_some())
        {
            found.push(read(resource, &description)?);
        }
    }
    Ok(found)
}

fn read(resource: &Resource, description: &Value) -> Called<Status> {
    let api = resource.api;
    let text = |value: &Value| value.as_str().map(|text| api.quote(text));
    let describe = |kind: Kind, parent: &Value| -> Called<Value> {
        let found = kind.named_in(api, parent).map(|it| it.describe()).transpose()?;
        Ok(found.flatten().unwrap_or_default())
    };
    let mut status = Status {
        name: resource.name.to_string(),
        status: api.quote(resource.status(description)),
        configuration: text(&description["EndpointConfigName"]),
        pending_configuration: text(&description["PendingDeploymentSummary"]["EndpointConfigName"]),
        ..Status::default()
    };
    let model = if resource.kind == Kind::Job {
        let resources = &description["TransformResources"];
        let runs = ["InProgress", "Stopping"].contains(&status.status.as_str());
        status.kind = Some("job");
        status.instance = text(&resources["InstanceType"]);
        status.count = if runs { resources["InstanceCount"].as_u64() } else { Some(0) };
        describe(Kind::Model, description)?
    } else {
        let configuration = describe(Kind::Configuration, description)?;
        let variant = &configuration["ProductionVariants"][0];
        let starting =
            variant["InitialInstanceCount"].as_u64().filter(|_| status.status == "Creating");
        status.kind = configuration.is_object().then(|| kind_of(&configuration));
        status.instance = text(&variant["InstanceType"]);
        status.count =
            starting.or(description["ProductionVariants"][0]["CurrentInstanceCount"].as_u64());
        if let Some(variant) = variant["VariantName"].as_str() {
            let range =
                Scalable { endpoint: &resource.name, variant, is_asynchronous: false }.range(api);
            let range = range.inspect_err(|it| tracing::warn!("its autoscaling is unknown: {it}"));
            (status.min_count, status.max_count) =
                range.ok().flatten().map(|[least, most]| (least, most)).unzip();
        }
        describe(Kind::Model, variant)?
    };
    let container = &model["PrimaryContainer"];
    status.model = files_of(&model)
        .map(|url| api.quote(url))
        .or(text(&container["Environment"]["HF_MODEL_ID"]));
    status.image = text(&container["Image"]);
    if let Some(reason) = description["FailureReason"].as_str() {
        // The failure may be that of an update, whose model is not the one that serves.
        let revisions = Revisions::find(api, &resource.name)?.ours;
        let models = revisions.iter().map(|(_, description)| description).chain([&model]);
        status.failure = Some(api.quote_without(reason, &Vec::from_iter(models.flat_map(secrets))));
    }
    Ok(status)
}

/// The values of a model's variables. Nothing records which are secret, so any may be, except the
/// Hub id that `status` shows anyway.
fn secrets(model: &Value) -> impl Iterator<Item = String> {
    let others = model["Containers"].as_array().into_iter().flatten();
    others
        .chain([&model["PrimaryContainer"]])
        .filter_map(|container| container["Environment"].as_object())
        .flatten()
        .filter(|(name, _)| *name != "HF_MODEL_ID")
        .filter_map(|(_, value)| value.as_str().map(String::from))
}

/// The kind of endpoint that a configuration makes.
pub fn kind_of(configuration: &Value) -> &'static str {
    if configuration["AsyncInferenceConfig"].is_object() {
        "asynchronous"
    } else if configuration["ProductionVariants"][0]["ServerlessConfig"].is_object() {
        "serverless"
    } else {
        "real-time"
    }
}
