//! Replaces a live endpoint's model. SageMaker starts new instances, moves the traffic once they are
//! healthy, and otherwise keeps the old ones. Nothing here ever deletes the endpoint.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::api::{Api, Call};
use crate::calls::{Inherited, calls, contents};
use crate::ledger::{Ledger, Upload};
use crate::resource::{IN_PROGRESS, Kind, Resource};
use crate::revisions::{Revisions, foreign};
use crate::scaling::{self, Scalable};
use crate::status::kind_of;
use crate::wait::watch;
use crate::{
    CONTENTS_TAG, Deployment, Error, Interrupts, Patience, Privacy, Result, Target, container_log,
};

/// How long an endpoint may look untouched after the call, before we stop trusting what it says.
const UNSEEN: Duration = Duration::from_secs(30);

/// The endpoint before its update.
struct Live {
    endpoint: Value,
    configuration: Value,
    inherited: Inherited,
}

enum End {
    Updated,
    /// The old model still serves.
    RolledBack(Error),
}

pub fn update(
    api: &Api,
    deployment: &Deployment,
    patience: Patience,
    upload: impl Upload,
) -> Result<()> {
    let endpoint = &Kind::Endpoint.named(api, &deployment.name);
    let interrupts = &Interrupts::catch()?;
    let (description, is_done) = settle(deployment, endpoint, interrupts)?;
    let live = Live::read(endpoint, description)?;
    // Listing them first keeps out whatever another update makes meanwhile.
    let mut old = Revisions::find(api, &deployment.name)?;
    let mut scaling = scaling::calls(deployment, &live.inherited.variant);
    if is_done {
        let current = &live.endpoint["EndpointConfigName"];
        old.ours.retain(|(it, _)| current != it.name.as_str());
        return finish(endpoint, scaling, old, interrupts);
    }
    live.check(deployment)?;
    live.inherited.privacy.kms_key.as_deref().inspect(|key| aws::encrypt_uploads_with(key));
    let scalable = Scalable::of(deployment, &live.inherited.variant);
    let paused = live.scaling_to_pause(api, deployment, &scalable, patience)?;

    let mut calls = calls(deployment, &live.inherited, |variable| &variable.value);
    let (_, call) = calls.pop().expect("the last is the update");
    let mut ledger = Ledger::new(api, deployment, interrupts);
    let serves_on = format!("{endpoint} still serves the old model");
    ledger.create(upload, &calls).map_err(|cause| ledger.abandon(cause).and(&serves_on))?;
    let end = match paused.as_ref().map_or(Ok(()), |_| scalable.deregister(api)) {
        Ok(()) => switch(deployment, endpoint, &live, &call, patience, interrupts),
        Err(refusal) => Ok(Some(End::RolledBack(refusal.into()))),
    };
    match (end, paused) {
        (Ok(None), _) => Ok(()),
        (Ok(Some(End::Updated)), paused) => {
            if let Some(paused) = paused.filter(|_| scaling.is_empty()) {
                scaling = paused.restoration;
            }
            finish(endpoint, scaling, old, interrupts)
        }
        (Ok(Some(End::RolledBack(mut cause))), paused) => {
            if let Some(Paused { restoration, notice }) = paused
                && let Err(refusal) = scaling::apply(api, restoration)
            {
                cause = cause.and(refusal).and(notice);
            }
            Err(ledger.abandon(cause).and(serves_on))
        }
        (Err(cause), paused) => {
            let cause =
                cause.and(format!("An update cannot be stopped, so it leaves {}", ledger.left()));
            let status = deployment.name.command("status");
            Err(paused
                .into_iter()
                .fold(cause, |cause, it| cause.and(it.notice))
                .and(format!("{status} looks again, and the same command sees the update through")))
        }
    }
}

/// Waits until the endpoint can be updated. It also tells whether the work that it waited for was
/// this very update, begun by an earlier run.
fn settle(
    deployment: &Deployment,
    endpoint: &Resource,
    interrupts: &Interrupts,
) -> Result<(Value, bool)> {
    let api = endpoint.api;
    let absent = || {
        let name = &endpoint.name;
        Error(format!(
            "there is no endpoint {name} in {} to update; check --name, or leave out --update",
            api.region
        ))
    };
    let (first, tags) = endpoint.find()?.ok_or_else(absent)?;
    if tags.owner().is_none() {
        return Err(Error(format!("{}; nothing was changed", foreign(endpoint))));
    }
    let settled = |status: &str, description: &Value| match status {
        "InService" => Ok(Some(description.clone())),
        _ if IN_PROGRESS.contains(&status) => Ok(None),
        _ => Err(Error(format!(
            "{endpoint} is {}, and only one in service can be updated; see {}",
            api.quote(status),
            endpoint.name.command("status")
        ))),
    };
    let description = watch(endpoint, interrupts, settled)?.ok_or_else(absent)?;
    let has_changed = first["EndpointConfigName"] != description["EndpointConfigName"];
    let new = Kind::Configuration.named_in(api, &description).filter(|_| has_changed);
    let both = new.map(|it| it.find()).transpose()?.flatten().zip(contents(deployment));
    Ok((
        description,
        both.is_some_and(|((_, tags), contents)| tags.get(CONTENTS_TAG) == Some(&contents)),
    ))
}

/// Autoscaling that is off for the length of an update.
struct Paused {
    restoration: Vec<Call>,
    /// What to tell the user if it stays off.
    notice: String,
}

impl Live {
    fn read(resource: &Resource, endpoint: Value) -> Result<Self> {
        let describe = |kind: Kind, parent: &Value| {
            let found = kind.named_in(resource.api, parent).map(|it| it.describe()).transpose()?;
            found.flatten().ok_or_else(|| {
                Error(format!("{resource} has lost its {}, so an update could not roll back; deploy under another --name", kind.noun()))
            })
        };
        let configuration = describe(Kind::Configuration, &endpoint)?;
        let variant = &configuration["ProductionVariants"][0];
        if configuration["ProductionVariants"][1].is_object()
            || configuration["ShadowProductionVariants"][0].is_object()
        {
            return Err(Error(format!(
                "{resource} has several variants, and an update would leave one; deploy under another --name"
            )));
        }
        let model = describe(Kind::Model, variant)?;
        let texts = |list: &Value| serde_json::from_value(list.clone()).unwrap_or_default();
        let inherited = Inherited {
            variant: variant["VariantName"].as_str().unwrap_or_default().into(),
            count: endpoint["ProductionVariants"][0]["DesiredInstanceCount"].as_u64().unwrap_or(1)
                as u32,
            privacy: Privacy {
                subnets: texts(&model["VpcConfig"]["Subnets"]),
                security_groups: texts(&model["VpcConfig"]["SecurityGroupIds"]),
                is_isolated: model["EnableNetworkIsolation"] == true,
                kms_key: configuration["KmsKeyId"].as_str().map(String::from),
            },
        };
        Ok(Self { endpoint, configuration, inherited })
    }

    /// Fails on an update that would break the endpoint's callers, or could not start.
    fn check(&self, deployment: &Deployment) -> Result<()> {
        let name = &deployment.name;
        let old = kind_of(&self.configuration);
        let new = match deployment.target {
            Target::Asynchronous { .. } => "asynchronous",
            Target::Serverless { .. } => "serverless",
            _ => "real-time",
        };
        if old != new {
            return Err(Error(format!(
                "{name} is {old}, and the update is {new}; give --async-output or --serverless as \
                 at first, or deploy under another --name"
            )));
        } else if self.inherited.privacy.is_isolated && deployment.data.is_none() {
            return Err(Error(format!(
                "{name} has network isolation, so it cannot download from the Hub; give --bucket"
            )));
        }
        Ok(())
    }

    /// SageMaker refuses another type of instance for a variant that scales.
    fn scaling_to_pause(
        &self,
        api: &Api,
        deployment: &Deployment,
        scalable: &Scalable,
        patience: Patience,
    ) -> Result<Option<Paused>> {
        let old = self.configuration["ProductionVariants"][0]["InstanceType"].as_str();
        if old.is_none_or(|old| old == deployment.host.instance) {
            return Ok(None);
        }
        // If it does scale, SageMaker will say so, and the old model serves on.
        let range = scalable
            .range(api)
            .inspect_err(|it| tracing::warn!("autoscaling is taken to be off: {it}"));
        let Ok(Some(range @ [least, most])) = range else { return Ok(None) };
        if patience == Patience::UntilCreated {
            return Err(Error("another type of instance needs autoscaling off until the update ends; leave out --no-wait".into()));
        }
        let notice = format!(
            "Its autoscaling is off: add --min-count {least} --max-count {most} to the next update"
        );
        Ok(Some(Paused { restoration: scalable.restoration(api, range)?, notice }))
    }
}

/// Starts the update and waits for its end, if it is to. An error means that the end is unknown.
fn switch(
    deployment: &Deployment,
    endpoint: &Resource,
    live: &Live,
    call: &Call,
    patience: Patience,
    interrupts: &Interrupts,
) -> Result<Option<End>> {
    let revision = Kind::Configuration.named(endpoint.api, &deployment.revision());
    match endpoint.api.call(call) {
        Ok(_) if patience == Patience::UntilCreated => return Ok(None),
        Ok(_) => tracing::info!("SageMaker is starting the new model beside the old"),
        Err(refusal) if !refusal.may_have_worked => {
            return Ok(Some(End::RolledBack(refusal.into())));
        }
        Err(refusal) => tracing::warn!("{refusal}; looking whether the update began"),
    }
    let start = Instant::now();
    let mut has_begun = false;
    let judge = |status: &str, now: &Value| {
        let has_changed = |field: &str| now[field] != live.endpoint[field];
        has_begun |= IN_PROGRESS.contains(&status)
            || has_changed("LastModifiedTime")
            || has_changed("FailureReason");
        let failure = || {
            let created =
                revision.describe().ok().flatten().and_then(|it| it["CreationTime"].as_f64());
            container_log::failure(endpoint, now, Some(created.unwrap_or_default()))
        };
        match status {
            "InService" if now["EndpointConfigName"] == revision.name.as_str() => {
                Ok(Some(End::Updated))
            }
            "InService" if has_changed("EndpointConfigName") => {
                Err(Error(format!("another update of {endpoint} came first")))
            }
            "InService" if has_begun => Ok(Some(End::RolledBack(failure()))),
            "InService" if start.elapsed() < UNSEEN => Ok(None),
            "InService" => Err(Error(format!("{endpoint} shows no sign of the update"))),
            _ if IN_PROGRESS.contains(&status) => Ok(None),
            _ => Err(failure().and(format!("It is {}", endpoint.api.quote(status)))),
        }
    };
    let end = watch(endpoint, interrupts, judge)?;
    end.map(Some).ok_or_else(|| Error(format!("{endpoint} was removed, at another's request")))
}

/// What follows once the new model serves.
fn finish(
    endpoint: &Resource,
    scaling: Vec<Call>,
    old: Revisions,
    interrupts: &Interrupts,
) -> Result<()> {
    let scaled = scaling::apply(endpoint.api, scaling);
    if let Err(cause) = old.unused(&[]).map_err(Error::from).and_then(|it| it.remove(interrupts)) {
        tracing::warn!(
            "the old configuration and model stay until the next update, at no charge: {cause}"
        );
    }
    scaled.map_err(|refusal| {
        let fix = "give --min-count and --max-count to another update";
        Error::from(refusal)
            .and(format!("{endpoint} serves the new model, but its autoscaling is not set: {fix}"))
    })
}
