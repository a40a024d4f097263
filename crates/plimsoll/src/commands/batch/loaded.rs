//! Keeps a model loaded from one job to the next, for jobs that are never resumed.

use std::sync::Arc;

use anyhow::Result;
use batch::{Destination, Footprint, Input, Target};
use engine::Plan;
use tasks::Isolation;
use tokio::runtime::Runtime;

use super::flags::{self, OF_THE_MODEL};
use crate::logs;
use crate::model::{BodyMemory, ModelSettings};
use crate::settings::{Given, Settings};
use crate::start::{self, Prepared};
use crate::subject::Subject;

pub const EDGE: BodyMemory =
    BodyMemory { wanted: batch::WORKING_BYTES, least: batch::WORKING_BYTES };
/// Each record carries these, so they are no reason to load a model again.
const OF_RECORDS: [&str; 2] = ["parameters", "choices"];

/// Has the plan hold what reading this input takes.
pub fn make_room(prepared: &mut Prepared, input: &Input) {
    prepared.tasks.files.reads_paths |= input.is_media();
    prepared.tasks.other_helper_bytes = input.helper_bytes();
}

/// Holds one model at a time, and stops it when dropped.
pub struct Keeper<'a> {
    pub runtime: &'a Runtime,
    kept: Option<Kept>,
}

struct Kept {
    /// The settings that it was loaded with, but for the task.
    settings: Vec<(&'static str, String)>,
    named_task: Option<String>,
    subject: Subject,
    model: server::Model,
}

impl<'a> Keeper<'a> {
    pub fn new(runtime: &'a Runtime) -> Self {
        Self { runtime, kept: None }
    }

    /// The input that the settings name, and what is to answer it.
    pub fn open(
        &mut self,
        settings: &Settings,
        given: &Given,
        destination: Option<&Destination>,
    ) -> Result<(Input, Target, Footprint)> {
        if let Some(mut remote) = flags::remote(settings, given)? {
            let subject = Subject::of_remote(settings);
            let mut input = flags::input(settings, &subject, destination)?;
            let server = self.runtime.block_on(remote.describe())?;
            flags::suit(&mut input.defaults, settings, &subject.described(&server), destination)?;
            return Ok((input, Target::Remote(Arc::new(remote)), Footprint::default()));
        }
        let mut read = None;
        let Kept { subject, model, .. } = self.load(given, |prepared, subject| {
            make_room(prepared, read.insert(flags::input(settings, subject, destination)?));
            Ok(())
        })?;
        let input = read.map_or_else(|| flags::input(settings, subject, destination), Ok)?;
        let target = Target::Local(model.served.clone(), model.id.as_str().into());
        Ok((input, target, model.plan.as_ref().map(footprint).unwrap_or_default()))
    }

    /// Loads a model ahead of its first job, and gives its task.
    pub fn preload(&mut self, given: &Given) -> Result<Option<String>> {
        Ok(self.load(given, |_, _| Ok(()))?.subject.task.as_ref().map(ToString::to_string))
    }

    /// `before` is called if the model has to be loaded, before it is planned.
    fn load(
        &mut self,
        given: &Given,
        before: impl FnOnce(&mut Prepared, &Subject) -> Result<()>,
    ) -> Result<&Kept> {
        let given = &given.without(&OF_RECORDS);
        let settings = Settings::read(given)?;
        let fields =
            given.origins(&OF_THE_MODEL).map(|(field, _)| field).filter(|it| *it != "task");
        let wanted: Vec<_> =
            fields.filter_map(|field| Some((field, given.choice(field)?.text.clone()))).collect();
        let suits = |kept: &Kept| {
            let task = kept.subject.task.as_ref().map(ToString::to_string);
            kept.settings == wanted
                && (settings.task == kept.named_task
                    || settings.task.is_some() && settings.task == task)
        };
        if !self.kept.as_ref().is_some_and(suits) {
            self.stop();
            let mut model_settings = ModelSettings::new(&settings, given)?;
            model_settings.tasks.prefers_saved_task = true;
            let mut prepared = Prepared::new(&model_settings, self.runtime.handle())?;
            let subject = Subject::of_local(&prepared)?;
            before(&mut prepared, &subject)?;
            let blueprint = prepared.plan(&model_settings.options, &EDGE)?;
            blueprint.iter().for_each(|blueprint| logs::show_plan(&blueprint.plan));
            let isolation = Isolation::Process { step_timeout: settings.step_timeout };
            let model = prepared.start(blueprint.as_ref(), isolation, |_, _| {})?;
            let kept = self.kept.insert(Kept {
                settings: wanted,
                named_task: settings.task,
                subject,
                model,
            });
            // So that the first records are timed as the others.
            start::warm_up(&kept.model, self.runtime.handle())?;
        }
        Ok(self.kept.as_ref().expect("it has been kept or loaded"))
    }

    fn stop(&mut self) {
        if let Some(kept) = self.kept.take() {
            self.runtime.block_on(kept.model.served.stop());
        }
    }
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Over the host and every GPU.
fn footprint(plan: &Plan) -> Footprint {
    let all = || plan.devices.iter().chain([&plan.host]);
    Footprint {
        flags: String::new(),
        precision: Some(plan.precision.to_string()),
        planned_bytes: Some(all().map(|memory| memory.planned_bytes).sum()),
        weights_bytes: Some(all().map(|memory| memory.parts.weights).sum()),
    }
}
