//! The adapters that a server starts with, and the room that it plans for them and for later ones.

use engine::Slots;
use store::{Depth, Repository, Source};

use crate::error::StartError;

/// The folder of a model whose adapters are served beside it, as in SageMaker's LMI containers.
pub const FOLDER: &str = "adapters";
/// Unless it is set, the count of slots is that of the adapters, within these.
const USUAL_SLOTS: [usize; 2] = [4, 8];
const USUAL_RANK: usize = 16;
/// A classifier that is loaded later may have this many labels, or as many as any at the start.
const USUAL_LABELS: usize = 32;
const MOST_SLOTS: usize = 256;
const MOST_RANK: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct AdapterSettings {
    /// `--lora-adapters`: each name, and where its adapter is.
    pub named: Vec<(String, String)>,
    /// Whether there are slots even if no adapter is named.
    pub is_enabled: bool,
    pub count: Option<usize>,
    pub rank: Option<usize>,
    /// How adapters are fetched. Its `confine` applies to the paths that callers give.
    pub source: Source,
    /// What [`Self::open`] found.
    pub opened: Vec<(String, Repository)>,
    pub slots: Option<Slots>,
}

impl AdapterSettings {
    /// Opens the adapters that are named.
    pub fn open_named(&self, depth: Depth) -> Result<Vec<(String, Repository)>, StartError> {
        self.named.iter().map(|(name, at)| Ok((name.clone(), self.open_one(at, depth)?))).collect()
    }

    pub(super) fn open_one(&self, at: &str, depth: Depth) -> Result<Repository, store::Error> {
        let (model, revision) = Source::split_revision(at);
        let adapter =
            Repository::open_alone(depth, &Source { model, revision, ..self.source.clone() })?;
        match adapter.is_adapter()? {
            true => Ok(adapter),
            false => Err(store::Error::Model(format!(
                "{at} has no adapter_config.json; give the folder that PEFT saved"
            ))),
        }
    }

    /// Opens the adapters that are named or that come with `model`, and sizes the slots.
    /// `has_engine` says whether the engine serves the model.
    pub fn open(
        &mut self,
        model: &Repository,
        has_engine: bool,
        depth: Depth,
    ) -> Result<(), StartError> {
        if !has_engine || self.count == Some(0) {
            let why = if has_engine { "--max-loras is 0" } else { "Python serves the model" };
            return match self.named.is_empty() {
                true => Ok(()),
                false => Err(StartError::Setting(format!(
                    "--lora-adapters (LORA_ADAPTERS) needs the engine's slots, and {why}; serve \
                     one adapter as the model instead"
                ))),
            };
        }
        self.opened = self.open_named(depth)?;
        if let Some(folder) = model.folder().map(|it| it.join(FOLDER)).filter(|it| it.is_dir()) {
            for file in store::files_below(&folder)? {
                let Some(name) = file.strip_suffix("/adapter_config.json") else { continue };
                if self.named.iter().all(|(taken, _)| taken != name) {
                    let adapter = self.open_one(&folder.join(name).to_string_lossy(), depth)?;
                    self.opened.push((name.into(), adapter));
                }
            }
        }
        if self.opened.is_empty() && !self.is_enabled && self.count.or(self.rank).is_none() {
            return Ok(());
        }
        let count = self.opened.len().clamp(USUAL_SLOTS[0], USUAL_SLOTS[1]);
        let mut slots = Slots { count, rank: USUAL_RANK, labels: USUAL_LABELS };
        for (_, repository) in &self.opened {
            let adapter = repository.adapter()?.expect("it is one").open()?;
            slots.rank = adapter.updates.values().map(|it| it.rank).fold(slots.rank, usize::max);
            slots.labels = slots.labels.max(adapter.labels().unwrap_or(0));
        }
        let within = |flag, value, most| match value <= most {
            true => Ok(value),
            false => {
                Err(StartError::Setting(format!("{flag} would be {value}, but the most is {most}")))
            }
        };
        slots.count = within("--max-loras", self.count.unwrap_or(slots.count), MOST_SLOTS)?;
        slots.rank = within("--max-lora-rank", self.rank.unwrap_or(slots.rank), MOST_RANK)?;
        self.slots = Some(slots);
        Ok(())
    }
}
