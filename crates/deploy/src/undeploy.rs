//! Removes a deployment by its name.

use crate::api::Api;
use crate::resource::{Kind, Resource};
use crate::{Error, Interrupts, Name, OWNER_TAG, Result};

/// The kinds of resource in the order of removal: each uses those after it.
const KINDS: [Kind; 4] = [Kind::Job, Kind::Endpoint, Kind::Configuration, Kind::Model];

/// Removes whatever is left of a deployment, and returns a description of each resource. With
/// `dry_run`, it removes nothing.
pub fn undeploy(name: &Name, dry_run: bool) -> Result<Vec<String>> {
    let api = &Api::new(Vec::new())?;
    let mut ours = Vec::new();
    let mut remarks = Vec::new();
    for resource in KINDS.map(|kind| Resource { api, kind, name }) {
        let description = match resource.describe() {
            Ok(Some(description)) => description,
            Ok(None) => continue,
            // Whoever only makes endpoints may have no right to ask about jobs.
            Err(refusal) if resource.kind == Kind::Job && !refusal.may_pass() => {
                tracing::warn!("{refusal}");
                continue;
            }
            Err(refusal) => return Err(refusal.into()),
        };
        if resource.kind == Kind::Job && resource.status(&description) != "InProgress" {
            continue;
        }
        if resource.owner(&description)?.is_none() {
            let remark = format!("{resource} has no tag {OWNER_TAG}, so `deploy` did not make it");
            // An endpoint that is not ours may use the other resources.
            if resource.kind == Kind::Endpoint {
                return Err(Error(format!("{remark}; nothing was removed")));
            }
            remarks.push(format!("{remark}, and it stays"));
            continue;
        }
        let configuration = description["EndpointConfigName"].as_str();
        if let Some(other) = configuration.filter(|&other| other != name.as_str()) {
            remarks.push(format!("the configuration {} came later, and stays", api.quote(other)));
        }
        let container = &description["PrimaryContainer"];
        let folder = container["ModelDataSource"]["S3DataSource"]["S3Uri"].as_str();
        if let Some(url) = container["ModelDataUrl"].as_str().or(folder) {
            remarks.push(format!("the model's files stay at {}", api.quote(url)));
        }
        ours.push(resource);
    }
    if ours.is_empty() && !remarks.is_empty() {
        return Err(Error(remarks.join("; ")));
    } else if ours.is_empty() {
        let region = &api.region;
        return Err(Error(format!(
            "there is no endpoint, running job or model named {name} in {region}; check the name \
             and AWS_REGION"
        )));
    }
    if !dry_run {
        let interrupts = Interrupts::catch().map_err(|cause| Error(cause.to_string()))?;
        for resource in &ours {
            let again = |cause| format!("{resource} is still there: {cause}; run this again");
            resource.remove(&interrupts).map_err(|cause| Error(again(cause)))?;
        }
    }
    remarks.iter().for_each(|remark| tracing::info!("{remark}"));
    Ok(ours.iter().map(ToString::to_string).collect())
}
