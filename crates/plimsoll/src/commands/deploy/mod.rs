//! `plimsoll deploy`.

mod arguments;
mod capacity;
mod hub;
mod joint;
mod privacy;
mod subject;
mod target;
mod unplanned;
mod variables;
mod version;

use anyhow::Result;
use aws::Url;
use deploy::{Deployment, ModelData, Name, Patience, Target, Workload};
use plan::Instance;

use super::{Command, Invocation, print};
use crate::settings::{Device, Given, Group, Settings, Usage};
use arguments::Account;
use capacity::Kept;
pub use subject::model_bytes;
use subject::{Place, Subject};
pub use target::beyond_job_volume;
use variables::Variables;

pub const COMMAND: Command = Command {
    name: "deploy",
    about: "Plan a model, then make or update a SageMaker endpoint, or run a transform job",
    groups: &[
        Group::Deploy,
        Group::Aws,
        Group::Model,
        Group::Models,
        Group::Hardware,
        Group::Limits,
        Group::Requests,
        Group::Python,
        Group::Server,
        Group::Access,
        Group::Logs,
    ],
    arguments: arguments::declare,
    run,
};

/// An endpoint's model above this is uploaded uncompressed, which spares each start the unpacking.
const LARGEST_ARCHIVE_BYTES: u64 = 2_000_000_000;

fn run(Invocation { matches, given }: Invocation) -> Result<()> {
    // The plan must see what the container will see.
    let extra = variables::extra(&matches)?;
    let mut environment = given.environment;
    environment.extend(extra.clone().into_iter().filter(|(_, value)| !value.is_empty()));
    let given = Given::new(COMMAND.groups, &matches, environment);
    let invocation = Invocation { matches, given };
    let settings = invocation.settings()?;
    let Invocation { matches, given } = &invocation;
    invocation.review_variables()?;

    let is_dry_run = matches.get_flag("dry-run");
    let is_job = matches.contains_id("input");
    let count = arguments::count(matches)?;
    let tags = arguments::tags(matches)?;
    let id = Deployment::new_id();
    // A job's name can never be used again.
    let model = settings.models.as_ref().unwrap_or(&settings.model);
    let usual_name = || Name::like(short_name(model), is_job.then_some(&id));
    let name = matches.get_one("name").cloned().unwrap_or_else(usual_name);
    let kept = Kept::read(matches, &name)?;
    let instance = target::instance(matches, &settings, kept)?;
    let range = capacity::range(matches, count, kept)?;
    let privacy = privacy::read(matches)?;
    let account = Account::read(&settings, given, is_dry_run)?;
    if settings.multi_model {
        let origin = given.origin("multi_model");
        return Err(
            Usage(format!("`deploy` makes an endpoint of one model; unset {origin}")).into()
        );
    }
    let subject = Subject::new(&invocation, &instance, !matches.get_flag("no-check"))?;

    let needs_archive = is_job || matches.get_flag("serverless");
    let keep: Vec<_> = matches.get_many("keep").into_iter().flatten().cloned().collect();
    let data = model_data(&subject, &account, &format!("{name}-{id}"), needs_archive, is_dry_run)?;
    let data = data.map(|data| ModelData { version: version::of(&subject, &keep), ..data });
    privacy::check(&privacy, &subject, data.as_ref())?;
    let has_python = subject.serving.needs_python();
    let work = Workload { bytes: subject.bytes, from_hub: data.is_none(), has_python };
    let host = target::host(matches, &instance, count, work)?;
    let target = target::target(matches, &settings, &subject, work, kept)?;

    let mut variables = Variables::new(given, extra);
    if let (Place::Hub { commit }, None) = (&subject.place, &data) {
        hub::name_model(&mut variables, &subject, commit, given)?;
    }
    // What is packed here has its adapters and its draft model in it.
    if data.is_none() || matches!(subject.place, Place::Archive | Place::S3(_)) {
        subject.adapters.iter().for_each(|adapters| variables.set("LORA_ADAPTERS", adapters));
        subject.draft.iter().for_each(|draft| variables.set("PLIMSOLL_DRAFT_MODEL", draft));
    }
    add_defaults(&mut variables, &settings, &subject, &target);
    if matches!(target, Target::Asynchronous { .. }) {
        capacity::suit_asynchronous(&mut variables, &settings, &subject, &instance);
    }
    let Account { image, role, .. } = account;
    let variables = variables.into_list();
    let deployment = Deployment {
        is_update: matches.get_flag("update"),
        scaling: range.map(|range| capacity::scaling(matches, range, subject.plan.as_ref(), kept)),
        patches: matches.get_many("patch").into_iter().flatten().cloned().collect(),
        name,
        id,
        image,
        role,
        data,
        variables,
        tags,
        host,
        target,
        privacy,
    };
    deployment.check_variables().and(deployment.check_patches()).map_err(Usage)?;
    let is_upload = deployment.data.as_ref().is_some_and(|data| data.is_upload);
    if !keep.is_empty() && (!is_upload || matches!(subject.place, Place::Archive)) {
        tracing::warn!("--keep has no effect: the model is not packed here");
    }
    // A dry run with no check needs no more of a model than its configuration.
    let is_packed = is_upload && !(is_dry_run && matches.get_flag("no-check"));
    let package = if is_packed { subject.package(keep)? } else { None };
    announce(&deployment, &subject, &instance);
    if is_dry_run {
        return print(&deploy::preview(&deployment));
    }

    let patience =
        if matches.get_flag("no-wait") { Patience::UntilCreated } else { Patience::UntilDone };
    deploy::launch(&deployment, patience, |url: &Url, stop: &_| {
        subject.upload(package, url, stop).map_err(|cause| deploy::Error(format!("{cause:#}")))
    })?;
    conclude(&deployment, patience);
    print(&format!("{}\n", deployment.name))
}

/// A model's short name: `flan` for `google/flan`, `flan.tar.gz` or `flan/model.tar.gz`.
fn short_name(model: &str) -> &str {
    let parts = model
        .trim_end_matches(".toml")
        .trim_end_matches(".tar.gz")
        .trim_end_matches(".tgz")
        .rsplit('/');
    parts.into_iter().find(|part| !["", ".", "..", "model", "output"].contains(part)).unwrap_or("")
}

/// Where SageMaker gets the model on S3. `None` leaves the download to the container. An upload
/// goes into a new `folder`.
fn model_data(
    subject: &Subject,
    account: &Account,
    folder: &str,
    needs_archive: bool,
    is_dry_run: bool,
) -> Result<Option<ModelData>, Usage> {
    let model = &subject.model_settings.source.model;
    let bucket = match (&subject.place, &account.bucket) {
        (Place::S3(url), _) if needs_archive && url.is_folder() => {
            return Err(Usage(format!(
                "{model} is a folder, and a transform job or a serverless endpoint takes only an \
                 archive; make one with `plimsoll pack --output s3://BUCKET/model.tar.gz`"
            )));
        }
        (Place::S3(url), _) => {
            return Ok(Some(ModelData { url: url.clone(), is_upload: false, version: None }));
        }
        (Place::Hub { .. }, None) => return Ok(None),
        (_, Some(bucket)) => bucket.clone(),
        (_, None) if is_dry_run => Url { bucket: "YOUR_BUCKET".into(), key: String::new() },
        (_, None) => {
            return Err(Usage(format!(
                "{model} must be uploaded; give --bucket, one in the same region that the role \
                 may read"
            )));
        }
    };
    let is_large = subject.bytes.is_some_and(|bytes| bytes > LARGEST_ARCHIVE_BYTES);
    let is_archive = needs_archive || !is_large || matches!(subject.place, Place::Archive);
    let url = bucket.join(folder).join(if is_archive { "model.tar.gz" } else { "" });
    Ok(Some(ModelData { url, is_upload: true, version: None }))
}

fn add_defaults(
    variables: &mut Variables,
    settings: &Settings,
    subject: &Subject,
    target: &Target,
) {
    // Otherwise an image without CUDA would start, and leave the GPUs idle.
    let is_on_gpus = subject.plan.as_ref().is_some_and(|plan| plan.placement.is_some());
    if is_on_gpus && settings.device == Device::Auto {
        variables.set("PLIMSOLL_DEVICE", "cuda");
    }
    if matches!(target, Target::Asynchronous { .. }) && settings.deadline.is_none() {
        variables.set("PLIMSOLL_DEADLINE", &format!("{}s", target::ASYNCHRONOUS_DEADLINE_SECONDS));
    }
}

fn announce(deployment: &Deployment, subject: &Subject, instance: &Instance) {
    let name = &deployment.name;
    let is_on_gpus =
        subject.plan.as_ref().map_or(deployment.host.has_gpus(), |it| it.placement.is_some());
    let image = match (subject.serving.needs_python(), is_on_gpus) {
        (false, false) => "`cpu`",
        (false, true) => "`cuda`",
        (true, false) => "`python`",
        (true, true) => "`python`, with DEVICE=cuda",
    };
    let place = capacity::describe(deployment, instance);
    tracing::info!("{name} is for {place}; it needs the image {image}");
}

fn conclude(deployment: &Deployment, patience: Patience) {
    let name = &deployment.name;
    let [status, undeploy] = ["status", "undeploy"].map(|verb| name.command(verb));
    match (&deployment.target, patience) {
        (Target::Transform(job), Patience::UntilDone) => {
            tracing::info!("the job is complete, and its answers are below {}", job.output);
        }
        (Target::Serverless { .. }, Patience::UntilDone) => {
            tracing::info!(
                "{name} is in service, and is charged for by the request; {undeploy} removes it"
            );
        }
        (_, Patience::UntilDone) => {
            tracing::info!("{name} is in service, and is charged for until {undeploy}");
        }
        (_, Patience::UntilCreated) => {
            tracing::info!(
                "SageMaker is starting {name}; {status} follows it, and {undeploy} removes it"
            );
        }
    }
}
