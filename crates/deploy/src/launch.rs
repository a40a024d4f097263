//! Creates a deployment. After a failure it leaves nothing behind, and in doubt it leaves everything.

use std::time::Duration;

use serde_json::Value;

use crate::api::Api;
use crate::calls::{Inherited, calls, contents};
use crate::ledger::{Ledger, Upload};
use crate::resource::{Kind, Resource};
use crate::wait::watch;
use crate::{
    CONTENTS_TAG, Deployment, Error, Interrupts, Result, Target, container_log, job_files, scaling,
    update,
};

/// A resource that was just created may not be found at once, so it is looked for this often.
const LOOKS: u32 = 4;
const PAUSE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Waits until the endpoint is in service, or the job complete.
    UntilDone,
    UntilCreated,
}

/// How a wait ended, if SageMaker said.
enum End {
    Done,
    Failed(Error),
    Gone,
}

/// `upload` is called if the model's data is an upload, once the names are known to be free.
pub fn launch(deployment: &Deployment, patience: Patience, upload: impl Upload) -> Result<()> {
    let api = &Api::new(deployment.secrets())?;
    deployment.privacy.kms_key.as_deref().inspect(|key| aws::encrypt_uploads_with(key));
    if deployment.is_update {
        return update::update(api, deployment, patience, upload);
    }
    let calls = calls(deployment, &Inherited::default(), |variable| &variable.value);
    let resources =
        Vec::from_iter(calls.iter().rev().map(|(kind, _)| kind.named(api, &deployment.name)));
    let last = &resources[0];
    for resource in &resources {
        match resource.describe()? {
            Some(found) if is_the_same(deployment, resource, &found)? => {
                return resume(deployment, patience, last);
            }
            Some(_) => return Err(taken(resource)),
            None => {}
        }
    }
    if let Target::Transform(job) = &deployment.target {
        job_files::check_output(job)?;
        job_files::check_input(job, deployment.count(1))?;
    }

    let interrupts = &Interrupts::catch()?;
    let mut ledger = Ledger::new(api, deployment, interrupts);
    ledger.create(upload, &calls).map_err(|cause| ledger.abandon(cause))?;
    if patience == Patience::UntilCreated {
        return Ok(());
    }
    match wait_for(last, interrupts) {
        Ok(End::Done) => {}
        Ok(End::Failed(cause)) => return Err(ledger.abandon(cause)),
        Ok(End::Gone) => {
            ledger.forget(last);
            return Err(ledger.abandon(gone(last)));
        }
        Err(cause) if interrupts.check().is_err() => return Err(ledger.abandon(cause)),
        Err(cause) => {
            return Err(detached(deployment, cause.and(format!("It leaves {}", ledger.left()))));
        }
    }
    if last.kind == Kind::Job {
        // A job that is complete needs its model no more.
        ledger.undo().unwrap_or_else(|left| tracing::warn!("{left}"));
    }
    scale(api, deployment)
}

/// Whether this is an endpoint that an earlier run of the same command made.
fn is_the_same(deployment: &Deployment, resource: &Resource, description: &Value) -> Result<bool> {
    let is_live = !["Failed", "Deleting"].contains(&resource.status(description));
    if resource.kind != Kind::Endpoint || !is_live {
        return Ok(false);
    }
    // The endpoint's own tags are those of its first deployment.
    let deployments = [&description["PendingDeploymentSummary"], description];
    let latest = deployments.iter().find_map(|it| Kind::Configuration.named_in(resource.api, it));
    let found = latest.map(|it| it.find()).transpose()?.flatten();
    let is_ours = resource.tags(description)?.owner().is_some();
    let both = found.zip(contents(deployment));
    Ok(is_ours
        && both.is_some_and(|((_, tags), contents)| tags.get(CONTENTS_TAG) == Some(&contents)))
}

fn taken(resource: &Resource) -> Error {
    let region = &resource.api.region;
    let undeploy = resource.name.command("undeploy");
    let other_fix = match resource.kind {
        Kind::Job => String::new(),
        Kind::Endpoint => {
            format!(", replace its model with --update, or remove it with {undeploy}")
        }
        _ => format!(", or remove it with {undeploy}"),
    };
    Error(format!("{resource} already exists in {region}; give another --name{other_fix}"))
}

/// Goes on where an earlier run stopped. This run has created nothing, so it removes nothing.
fn resume(deployment: &Deployment, patience: Patience, endpoint: &Resource) -> Result<()> {
    tracing::info!(
        "{endpoint} exists with this model and these settings; --update would start it afresh"
    );
    if patience == Patience::UntilCreated {
        return Ok(());
    }
    match wait_for(endpoint, &Interrupts::catch()?) {
        Ok(End::Done) => scale(endpoint.api, deployment),
        Ok(End::Failed(cause)) => {
            Err(cause.and(format!("Remove it with {}", endpoint.name.command("undeploy"))))
        }
        Ok(End::Gone) => Err(gone(endpoint)),
        Err(cause) => {
            Err(detached(deployment, cause.and(format!("It leaves {endpoint} (charged for)"))))
        }
    }
}

/// An error means that the resource's fate is unknown.
fn wait_for(resource: &Resource, interrupts: &Interrupts) -> Result<End> {
    let judge = |status: &str, description: &Value| match status {
        "InService" | "Completed" => Ok(Some(End::Done)),
        "Failed" => Ok(Some(End::Failed(container_log::failure(resource, description, None)))),
        "Deleting" | "Stopping" | "Stopped" => {
            Ok(Some(End::Failed(Error(format!("{resource} is {status}, at another's request")))))
        }
        "OutOfService" | "UpdateRollbackFailed" => Err(Error(format!("{resource} is {status}"))),
        _ => Ok(None),
    };
    for look in 0..LOOKS {
        interrupts.sleep(PAUSE * look)?;
        if let Some(end) = watch(resource, interrupts, judge)? {
            return Ok(end);
        }
    }
    Ok(End::Gone)
}

fn gone(resource: &Resource) -> Error {
    Error(format!("{resource} was removed, at another's request"))
}

fn detached(deployment: &Deployment, cause: Error) -> Error {
    let [status, undeploy] = ["status", "undeploy"].map(|verb| deployment.name.command(verb));
    let again =
        if contents(deployment).is_some() { ", the same command goes on waiting" } else { "" };
    cause.and(format!("SageMaker carries on: {status} looks again{again}, and {undeploy} ends it"))
}

/// Autoscaling can be set only on an endpoint that is in service.
fn scale(api: &Api, deployment: &Deployment) -> Result<()> {
    let calls = scaling::calls(deployment, &Inherited::default().variant);
    scaling::apply(api, calls).map_err(|refusal| {
        let name = &deployment.name;
        Error::from(refusal).and(format!(
            "{name} is in service and is charged for, but does not scale: run the same command \
             again, or {}",
            name.command("undeploy")
        ))
    })
}
