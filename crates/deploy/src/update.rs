//! Replaces a live endpoint's model. SageMaker starts new instances, moves the traffic once they are
//! healthy, and otherwise keeps the old ones. Nothing here ever deletes the endpoint.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::api::{Api, Call};
use crate::calls::{Inherited, calls, contents};
use crate::ledger::{Ledger, Upload};
use crate::resource::{IN_PROGRESS, Kind, Resource, Tags};
use crate::revisions::{Revisions, foreign};
use crate::scaling::{self, LiveScaling, Scalable};
use crate::status::kind_of;
use crate::wait::watch;
use crate::{
    CONTENTS_TAG, Deployment, Error, Interrupts, MOST_TAGS, Patch, Patience, Privacy, Result,
    Target, container_log,
};

/// How long an endpoint may show no sign of the update, before we stop trusting what it says.
const UNSEEN: Duration = Duration::from_secs(30);

/// The endpoint before its update.
struct Live {
    endpoint: Value,
    tags: Tags,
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
    let live = Live::read(deployment, endpoint, description)?;
    // Listing them first keeps out whatever another update makes meanwhile.
    let mut old = Revisions::find(api, &deployment.name)?;
    if is_done {
        let current = &live.endpoint["EndpointConfigName"];
        old.ours.retain(|(it, _)| current != it.name.as_str());
        return finish(deployment, endpoint, &live, None, old, interrupts);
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
    let pause = |paused: &Paused| {
        // This comes first, since a run that is killed cannot say it afterwards.
        let flags = &paused.flags;
        tracing::warn!(
            "autoscaling is off until the update ends; if this run does not see that, run it again with {flags}"
        );
        scalable.deregister(api)
    };
    let end = match paused.as_ref().map_or(Ok(()), pause) {
        Ok(()) => switch(deployment, endpoint, &call, patience, interrupts),
        Err(refusal) => Ok(Some(End::RolledBack(refusal.into()))),
    };
    match end {
        Ok(None) => live.retag(deployment, endpoint),
        Ok(Some(End::Updated)) => finish(deployment, endpoint, &live, paused, old, interrupts),
        Ok(Some(End::RolledBack(mut cause))) => {
            if let Some(Paused { restoration, flags }) = paused {
                if let Err(refusal) = scaling::apply(api, restoration) {
                    let notice = format!("Its autoscaling is off: add {flags} to the next update");
                    cause = cause.and(refusal).and(notice);
                }
            } else if deployment.scaling.is_some() {
                cause = cause.and("The flags for autoscaling have not been applied");
            }
            Err(ledger.abandon(cause).and(serves_on))
        }
        Err(cause) => {
            let cause =
                cause.and(format!("An update cannot be stopped, so it leaves {}", ledger.left()));
            let status = deployment.name.command("status");
            Err(cause.and(match paused {
                None => {
                    format!("{status} looks again, and the same command sees the update through")
                }
                Some(Paused { flags, .. }) => format!(
                    "Its autoscaling is off. {status} looks again; to see the update through and \
                     turn autoscaling on, run this again with {flags}"
                ),
            }))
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
    /// The flags with which a later run would set it, since nothing else remembers it.
    flags: String,
}

impl Live {
    fn read(deployment: &Deployment, resource: &Resource, endpoint: Value) -> Result<Self> {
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
        // What a patch removes or replaces is not kept for any other use either, such as the upload.
        let mut model = describe(Kind::Model, variant)?;
        Patch::merge_all(&deployment.patches, "CreateModel", &mut model);
        let mut patched = configuration.clone();
        Patch::merge_all(&deployment.patches, "CreateEndpointConfig", &mut patched);
        let tags = resource.tags(&endpoint)?;
        let is_users = |key: &str| !key.starts_with("plimsoll:") && !key.starts_with("sagemaker:");
        let users_tags = tags.counted().filter(|(key, _)| is_users(key));
        let texts = |list: &Value| serde_json::from_value(list.clone()).unwrap_or_default();
        let inherited = Inherited {
            variant: variant["VariantName"].as_str().unwrap_or_default().into(),
            count: endpoint["ProductionVariants"][0]["DesiredInstanceCount"].as_u64().unwrap_or(1)
                as u32,
            privacy: Privacy {
                subnets: texts(&model["VpcConfig"]["Subnets"]),
                security_groups: texts(&model["VpcConfig"]["SecurityGroupIds"]),
                is_isolated: model["EnableNetworkIsolation"] == true,
                kms_key: patched["KmsKeyId"].as_str().map(String::from),
            },
            tags: users_tags.map(|(key, value)| (key.into(), value.into())).collect(),
        };
        Ok(Self { endpoint, tags, configuration, inherited })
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
        let new_keys = deployment.tags.iter().filter(|(key, _)| self.tags.get(key).is_none());
        let count = self.tags.counted().count() + new_keys.count();
        if count > MOST_TAGS {
            return Err(Error(format!(
                "with those of --tag, {name} would have {count} tags, and the most is {MOST_TAGS}; \
                 give fewer, or remove some from the endpoint"
            )));
        }
        Ok(())
    }

    /// Gives the endpoint the deployment's tags, which `UpdateEndpoint` cannot.
    fn retag(&self, deployment: &Deployment, endpoint: &Resource) -> Result<()> {
        let changed =
            deployment.tags.iter().filter(|(key, value)| self.tags.get(key) != Some(value));
        let tags = Vec::from_iter(changed.map(|(key, value)| json!({"Key": key, "Value": value})));
        if tags.is_empty() {
            return Ok(());
        }
        let request = json!({"ResourceArn": self.endpoint["EndpointArn"], "Tags": tags});
        endpoint.api.sagemaker("AddTags", request).map(drop).map_err(|refusal| {
            Error::from(refusal).and(format!(
                "The update stands, but {endpoint} keeps its old tags: give --tag to another update"
            ))
        })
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
        let live = match scalable.read(api) {
            Ok(Some(live)) => live,
            Ok(None) => return Ok(None),
            Err(refusal) => {
                tracing::warn!("autoscaling is taken to be off: {refusal}");
                return Ok(None);
            }
        };
        if patience == Patience::UntilCreated {
            return Err(Error("another type of instance needs autoscaling off until the update ends; leave out --no-wait".into()));
        }
        let flags = deployment.scaling.map_or(live, LiveScaling::from).flags();
        Ok(Some(Paused { restoration: scalable.restoration(api, live)?, flags }))
    }
}

/// Starts the update and waits for its end, if it is to. An error means that the end is unknown.
fn switch(
    deployment: &Deployment,
    endpoint: &Resource,
    call: &Call,
    patience: Patience,
    interrupts: &Interrupts,
) -> Result<Option<End>> {
    let revision = Kind::Configuration.named(endpoint.api, &deployment.revision());
    // The upload may have taken long, and what happened meanwhile is not this update's doing.
    let before = match endpoint.describe() {
        Ok(description) => description.unwrap_or_default(),
        Err(refusal) => return Ok(Some(End::RolledBack(refusal.into()))),
    };
    match endpoint.api.call(call) {
        Ok(_) if patience == Patience::UntilCreated => return Ok(None),
        Ok(_) => tracing::info!("SageMaker is starting the new model beside the old"),
        Err(refusal) if !refusal.may_have_worked => {
            return Ok(Some(End::RolledBack(refusal.into())));
        }
        Err(refusal) => tracing::warn!("{refusal}; looking whether the update began"),
    }
    let mut last_sign = Instant::now();
    let mut has_begun = false;
    let judge = |status: &str, now: &Value| {
        let has_changed = |field: &str| now[field] != before[field];
        if IN_PROGRESS.contains(&status) {
            has_begun = true;
            last_sign = Instant::now();
        }
        // A stale answer also shows the old model in service, so only a reason proves a failure.
        // The reason may be the same as last time.
        let has_failed =
            now["FailureReason"].is_string() && (has_begun || has_changed("FailureReason"));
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
            "InService" if has_failed => Ok(Some(End::RolledBack(failure()))),
            "InService" if last_sign.elapsed() < UNSEEN => Ok(None),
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
    deployment: &Deployment,
    endpoint: &Resource,
    live: &Live,
    paused: Option<Paused>,
    old: Revisions,
    interrupts: &Interrupts,
) -> Result<()> {
    let (scaling, flags) = match (deployment.scaling, paused) {
        (Some(given), _) => {
            (scaling::calls(deployment, &live.inherited.variant), LiveScaling::from(given).flags())
        }
        (None, Some(Paused { restoration, flags })) => (restoration, flags),
        (None, None) => Default::default(),
    };
    let scaled = scaling::apply(endpoint.api, scaling).map_err(|refusal| {
        Error::from(refusal).and(format!(
            "{endpoint} serves the new model, but its autoscaling is not set: run this again with {flags}"
        ))
    });
    let tagged = live.retag(deployment, endpoint);
    if let Err(cause) = old.unused(&[]).map_err(Error::from).and_then(|it| it.remove(interrupts)) {
        tracing::warn!(
            "the old configuration and model stay until the next update, at no charge: {cause}"
        );
    }
    scaled.and(tagged)
}
