//! Removes a deployment by its name.

use serde_json::Value;

use crate::api::{Api, Cause, Refusal};
use crate::resource::{Kind, Resource};
use crate::revisions::{Revisions, foreign};
use crate::scaling::Scalable;
use crate::{Error, Interrupts, Name, Result};

/// Removes whatever is left of a deployment, and returns a description of each resource. With
/// `dry_run`, it removes nothing.
pub fn undeploy(name: &Name, dry_run: bool) -> Result<Vec<String>> {
    let api = &Api::new(Vec::new())?;
    let mut remarks = Vec::new();
    let running = running(api, name, &mut remarks)?;
    let interrupts = &Interrupts::catch()?;
    // These are what costs money, so nothing that goes wrong with the rest may delay them.
    for resource in running.iter().filter(|_| !dry_run) {
        let again = |cause| format!("{resource} may still be charged for: {cause}; run this again");
        resource.remove(interrupts).map_err(|cause| Error(again(cause)))?;
    }

    let again = |cause: Error| {
        cause.and("Configurations and models may be left, at no charge; run this again")
    };
    let mut revisions = Revisions::find(api, name).map_err(|it| again(it.into()))?;
    remarks.append(&mut revisions.remarks);
    if running.is_empty() && revisions.ours.is_empty() {
        let region = &api.region;
        let absent = format!(
            "there is no endpoint, running job or model named {name} in {region}; check the name and --region"
        );
        return Err(Error(if remarks.is_empty() { absent } else { remarks.join("; ") }));
    }
    let mut removed = Vec::from_iter(running.iter().map(ToString::to_string));
    removed.extend(end_autoscaling(api, name, &revisions, dry_run));
    let unused = match revisions.unused(&running) {
        Err(refusal) if refusal.cause == Cause::Denied => {
            tracing::warn!(
                "its configuration and model stay, since another endpoint may use them: {refusal}; \
                 allow that call and run this again, or deploy under another --name"
            );
            Revisions::default()
        }
        unused => unused.map_err(|it| again(it.into()))?,
    };
    if !dry_run {
        unused.remove(interrupts).map_err(again)?;
    }
    remarks.iter().for_each(|remark| tracing::info!("{remark}"));
    removed.extend(unused.ours.iter().map(|(resource, _)| resource.to_string()));
    Ok(removed)
}

/// The endpoint and the running job of this name, if they are ours.
fn running<'a>(api: &'a Api, name: &Name, remarks: &mut Vec<String>) -> Result<Vec<Resource<'a>>> {
    let mut ours = Vec::new();
    for resource in [Kind::Job, Kind::Endpoint].map(|kind| kind.named(api, name)) {
        let description = match resource.describe() {
            Ok(Some(description)) => description,
            Ok(None) => continue,
            // Whoever only makes endpoints may have no right to ask about jobs.
            Err(refusal) if resource.kind == Kind::Job && refusal.cause == Cause::Denied => {
                tracing::warn!("{refusal}");
                continue;
            }
            Err(refusal) => return Err(refusal.into()),
        };
        if resource.kind == Kind::Job && resource.status(&description) != "InProgress" {
            continue;
        }
        match (resource.tags(&description)?.owner(), resource.kind) {
            (Some(_), _) => {
                if let Some(configuration) = Kind::Configuration.named_in(api, &description)
                    && configuration
                        .find()
                        .is_ok_and(|it| it.is_some_and(|(_, tags)| tags.owner().is_none()))
                {
                    remarks.push(format!("{configuration} came later, and stays"));
                }
                ours.push(resource);
            }
            (None, Kind::Endpoint) => {
                return Err(Error(format!("{}; nothing was removed", foreign(&resource))));
            }
            (None, _) => remarks.push(format!("{}, and it stays", foreign(&resource))),
        }
    }
    Ok(ours)
}

/// SageMaker ends an endpoint's autoscaling by itself where it can, so a failure here is no error.
fn end_autoscaling(
    api: &Api,
    endpoint: &Name,
    revisions: &Revisions,
    dry_run: bool,
) -> Option<String> {
    let is_configuration = |(it, _): &&(Resource, Value)| it.kind == Kind::Configuration;
    let (_, configuration) = revisions.ours.iter().find(is_configuration)?;
    let scalable = Scalable {
        endpoint,
        variant: configuration["ProductionVariants"][0]["VariantName"].as_str()?,
        is_asynchronous: configuration["AsyncInferenceConfig"].is_object(),
    };
    let end = || {
        let range = scalable.range(api)?;
        if !dry_run {
            scalable.remove_alarm(api)?;
            range.map(|_| scalable.deregister(api)).transpose()?;
        }
        Ok(range.map(|_| format!("the autoscaling of {endpoint}")))
    };
    end().unwrap_or_else(|refusal: Refusal| {
        tracing::warn!("if {endpoint} had autoscaling, that and its alarms in CloudWatch may be left: {refusal}");
        None
    })
}
