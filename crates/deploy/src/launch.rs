//! Creates a deployment, or leaves nothing behind.

use std::sync::atomic::AtomicBool;

use aws::{Bucket, Url};
use serde_json::Value;

use crate::api::Api;
use crate::calls::calls;
use crate::resource::{Kind, Resource};
use crate::wait::watch;
use crate::{Deployment, Error, Interrupts, Result, Target, container_log, job_files};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Waits until the endpoint is in service, or the job complete.
    UntilDone,
    UntilCreated,
}

struct Launch<'a> {
    api: &'a Api,
    deployment: &'a Deployment,
    interrupts: &'a Interrupts,
    has_uploaded: bool,
    /// The resources that were requested, in order, each with whether SageMaker confirmed its
    /// creation.
    created: Vec<(Resource<'a>, bool)>,
}

/// `upload` is called if the model's data is an upload, once the names are known to be free. If it
/// fails, or its flag is set, it must leave nothing.
pub fn launch(
    deployment: &Deployment,
    patience: Patience,
    upload: impl FnOnce(&Url, &AtomicBool) -> Result<()>,
) -> Result<()> {
    let api = &Api::new(deployment.secrets())?;
    let calls = calls(deployment, |variable| &variable.value);
    let resource = |kind| Resource { api, kind, name: &deployment.name };
    calls.iter().rev().try_for_each(|&(kind, _)| check_free(resource(kind)))?;
    if let Target::Transform(job) = &deployment.target {
        job_files::check_input(job, deployment.host.count)?;
        job_files::check_output(job)?;
    }

    let interrupts = &Interrupts::catch().map_err(|cause| Error(cause.to_string()))?;
    let mut launch = Launch { api, deployment, interrupts, has_uploaded: false, created: vec![] };
    let outcome = (|| {
        if let Some(data) = deployment.data.as_ref().filter(|data| data.is_upload) {
            upload(&data.url, interrupts.flag())?;
            launch.has_uploaded = true;
        }
        calls.iter().try_for_each(|(kind, request)| launch.create(resource(*kind), request))?;
        match (patience, launch.created.last()) {
            (Patience::UntilDone, Some(&(last, _))) => launch.wait_for(last),
            _ => interrupts.check(),
        }
    })();
    match (outcome, &deployment.target, patience) {
        (Err(cause), ..) => {
            let cause = if interrupts.take() { "interrupted".into() } else { cause.0 };
            tracing::warn!("the deployment failed; removing what it created");
            let fate = match launch.undo() {
                Ok(()) => "Nothing that it created is left".into(),
                Err(left) => left.0,
            };
            Err(Error(format!("{}. {fate}", cause.trim_end_matches('.'))))
        }
        // A job that is complete needs its model no more.
        (Ok(()), Target::Transform(_), Patience::UntilDone) => {
            launch.undo().unwrap_or_else(|left| tracing::warn!("{left}"));
            Ok(())
        }
        (Ok(()), ..) => Ok(()),
    }
}

fn check_free(resource: Resource) -> Result<()> {
    if resource.describe()?.is_none() {
        return Ok(());
    }
    let region = &resource.api.region;
    let name = resource.name;
    let other_fix = match resource.kind {
        Kind::Job => String::new(),
        _ => format!(", or remove it with `plimsoll undeploy {name}`"),
    };
    Err(Error(format!("{resource} already exists in {region}; give another --name{other_fix}")))
}

impl<'a> Launch<'a> {
    fn create(&mut self, resource: Resource<'a>, request: &Value) -> Result<()> {
        self.interrupts.check()?;
        match self.api.sagemaker(&format!("Create{}", resource.kind.noun()), request) {
            Ok(_) => {}
            Err(refusal) if !refusal.may_have_worked => return Err(refusal.into()),
            // The resource exists and is ours, so only the reply was lost.
            Err(_) if self.owns(resource).is_ok_and(|owns| owns) => {}
            Err(refusal) => {
                self.created.push((resource, false));
                return Err(refusal.into());
            }
        }
        self.created.push((resource, true));
        tracing::info!("created {resource}");
        Ok(())
    }

    fn owns(&self, resource: Resource) -> Result<bool> {
        let Some(description) = resource.describe()? else { return Ok(false) };
        Ok(resource.owner(&description)?.as_ref() == Some(&self.deployment.id))
    }

    fn wait_for(&self, resource: Resource) -> Result<()> {
        let judge = |status: &str, description: &Value| match status {
            "InService" | "Completed" => Ok(Some(())),
            "Failed" | "OutOfService" => Err(self.failure(resource, description)),
            "Deleting" | "Stopping" | "Stopped" => {
                Err(Error(format!("{resource} is {status}, at another's request")))
            }
            _ => Ok(None),
        };
        let gone = || Error(format!("{resource} was removed, at another's request"));
        watch(resource, self.interrupts, judge)?.ok_or_else(gone)
    }

    fn failure(&self, resource: Resource, description: &Value) -> Error {
        let reason = self.api.quote(description["FailureReason"].as_str().unwrap_or("no reason"));
        let start = description["CreationTime"].as_f64().unwrap_or_default();
        let lines = container_log::tail(resource, start);
        lines.iter().for_each(|line| tracing::warn!("the container said: {line}"));
        let last = lines.last().map_or(String::new(), |line| format!(", and ends \"{line}\""));
        Error(format!(
            "{resource} failed: {}. Its log is CloudWatch's {}{last}",
            reason.trim_end_matches('.'),
            container_log::group(resource)
        ))
    }

    /// Removes what was created, newest first. It stops at the first resource that cannot be
    /// removed, since that still uses the ones before it.
    fn undo(&mut self) -> Result<()> {
        while let Some((resource, is_confirmed)) = self.created.pop() {
            // In a long wait, another may have removed it and taken the name.
            let owns =
                self.owns(resource).or_else(|cause| is_confirmed.then_some(true).ok_or(cause));
            let removed =
                owns.and_then(|owns| if owns { resource.remove(self.interrupts) } else { Ok(()) });
            removed.map_err(|cause| {
                let name = resource.name;
                Error(format!(
                    "Removing {resource} did not finish ({cause}), so it may still be charged \
                     for: run `plimsoll undeploy {name}`"
                ))
            })?;
        }
        let Some(data) = self.deployment.data.as_ref().filter(|_| self.has_uploaded) else {
            return Ok(());
        };
        let url = &data.url;
        let bucket = Bucket::open(&data.url.bucket)?;
        let deleted =
            if url.is_folder() { bucket.delete_folder(&url.key) } else { bucket.delete(&url.key) };
        deleted.map_err(|cause| Error(format!("The upload may still be there: {cause}")))?;
        tracing::info!("removed {url}");
        Ok(())
    }
}
