//! What the region's endpoints and jobs are using. SageMaker would delete it from under them.

use serde_json::{Value, json};

use crate::api::{Api, Call, Called, Cause, SAGEMAKER};
use crate::resource::{Kind, Resource};

/// Each configuration and model that is in use, with its user.
#[derive(Default)]
pub struct Users<'a>(Vec<(Resource<'a>, Resource<'a>)>);

impl<'a> Users<'a> {
    /// Asks every endpoint and running job, but for those that are `leaving`.
    pub fn find(api: &'a Api, leaving: &[Resource<'a>]) -> Called<Self> {
        let mut all = Kind::Endpoint.list(api, None)?;
        match Kind::Job.list(api, None) {
            // Whoever only makes endpoints may have no right to ask about jobs.
            Err(refusal) if refusal.cause == Cause::Denied => {
                tracing::warn!("only endpoints are asked what they use: {refusal}");
            }
            jobs => all.extend(jobs?),
        }
        let mut users = Vec::new();
        for user in all.iter().filter(|it| !leaving.contains(it)) {
            users.extend(used_by(user)?.into_iter().map(|used| (used, user.clone())));
        }
        Ok(Self(users))
    }

    pub fn of(&self, resource: &Resource<'a>) -> Option<&Resource<'a>> {
        self.0.iter().find(|(used, _)| used == resource).map(|(_, user)| user)
    }
}

fn used_by<'a>(user: &Resource<'a>) -> Called<Vec<Resource<'a>>> {
    let api = user.api;
    let Some(description) = user.describe()? else { return Ok(Vec::new()) };
    let mut used = Vec::from_iter(Kind::Model.named_in(api, &description));
    // During an update it needs both the old configuration and the new.
    let deployments = [&description, &description["PendingDeploymentSummary"]];
    for configuration in deployments.iter().filter_map(|it| Kind::Configuration.named_in(api, it)) {
        let description = configuration.describe()?.unwrap_or_default();
        let lists = [&description["ProductionVariants"], &description["ShadowProductionVariants"]];
        for variant in lists.into_iter().filter_map(Value::as_array).flatten() {
            match Kind::Model.named_in(api, variant) {
                Some(model) => used.push(model),
                None => used.extend(models_of_components(user)?),
            }
        }
        used.push(configuration);
    }
    Ok(used)
}

/// A variant with no model of its own hosts inference components, which have theirs.
fn models_of_components<'a>(endpoint: &Resource<'a>) -> Called<Vec<Resource<'a>>> {
    let api = endpoint.api;
    let request = json!({"EndpointNameEquals": endpoint.name.as_str()});
    let listing = Call::new(&SAGEMAKER, "ListInferenceComponents", request);
    let mut models = Vec::new();
    for component in api.list(listing, "InferenceComponents", usize::MAX)? {
        let request = json!({"InferenceComponentName": component["InferenceComponentName"]});
        let description = api.sagemaker("DescribeInferenceComponent", request)?;
        models.extend(Kind::Model.named_in(api, &description["Specification"]));
    }
    Ok(models)
}
