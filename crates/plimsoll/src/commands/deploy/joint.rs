//! The models of `--models` as one thing to deploy. They are always uploaded, as one archive or
//! folder, which the container serves with no flag.

use std::path::Path;

use anyhow::{Result, bail};
use plan::Instance;
use store::Depth;

use super::subject::{self, Place, Subject};
use super::version;
use crate::commands::Invocation;
use crate::commands::plan::{JointPlanner, Outline};
use crate::failure::DoesNotFit;
use crate::logs;
use crate::model::ModelSettings;
use crate::models_file::ModelsFile;
use crate::settings::Usage;

/// Fails on models that do not fit, or with `checks`, that `plimsoll check` would refuse.
pub fn subject(
    file: ModelsFile,
    invocation: &Invocation,
    instance: &Instance,
    checks: bool,
) -> Result<Subject> {
    let planner = JointPlanner::new(&file)?;
    let plan = planner.plan_on(Some(instance))?;
    logs::show_joint_plan(&plan);
    anyhow::ensure!(plan.fits, DoesNotFit(plan.refusal()));
    planner.require_known().unwrap_or_else(|unknown| tracing::warn!("{unknown}"));

    let unpacked = file.unpacked_folder();
    let inspect = |Outline { entry, repository, serving }: &Outline| {
        let model_settings = entry.model_settings()?;
        let model = &model_settings.source.model;
        subject::refuse_outside_handler(&model_settings.python)?;
        let is_outside =
            |folder| Path::new(model).exists() && !Path::new(model).starts_with(folder);
        if unpacked.as_ref().is_some_and(is_outside) {
            bail!(Usage(format!("{model} is on this machine only; pack the models again")));
        }
        if checks && subject::is_cheap_to_check(Some(repository)) {
            subject::check(invocation, &model_settings)?;
        }
        let planned =
            serving.is_planned().then(|| subject::weight_bytes(repository, &model_settings.tasks));
        Ok(planned.transpose()?.max(subject::locate(model, Some(repository))?.1))
    };
    let sizes = planner.outlines.iter().map(|outline| outline.entry.within(|| inspect(outline)));
    let bytes = sizes.collect::<Result<Vec<_>>>()?.into_iter().flatten().sum();

    let stamp = |Outline { entry, repository, .. }: &Outline| {
        let settings = entry.model_settings().ok()?;
        let adapters = settings.tasks.adapters.open_named(Depth::Outline).ok()?;
        let draft = settings.draft.open_named(Depth::Config).ok()?;
        version::stamps(repository, &adapters, draft.as_ref())
    };
    let stamps: Option<Vec<_>> = planner.outlines.iter().map(stamp).collect();
    let stamps = stamps.map(|it| [it.concat(), vec![file.text_when_packed()]].concat());

    // The most demanding model decides the image, and whether the container must find GPUs.
    let servings = planner.outlines.iter().map(|outline| &outline.serving);
    let serving = servings.max_by_key(|it| it.needs_python()).expect("there is a model").clone();
    let plans = plan.models.into_iter().map(|share| share.plan);
    Ok(Subject {
        model_settings: ModelSettings::for_any_machine(&file.settings, &file.given)?,
        place: match unpacked {
            Some(_) => subject::locate(file.location(), None)?.0,
            None => Place::Folder,
        },
        base: None,
        adapters: None,
        draft: None,
        serving,
        plan: plans.max_by_key(|it| (it.placement.is_some(), it.limits.max_concurrent_requests)),
        bytes: Some(bytes),
        stamps,
        models: Some(file),
    })
}
