//! Which draft model is meant: the one of `--draft-model`, or else the one that was packed with the
//! model.

use std::sync::Arc;

use anyhow::{Context, Result};
use engine::{Draft, Facts};
use store::{DRAFT_FOLDER, Depth, Repository, Source};

use crate::settings::{Given, Settings, Usage};

#[derive(Clone)]
pub struct DraftSettings {
    named: Option<Source>,
    /// With `--speculate 0` none is loaded.
    is_off: bool,
}

impl DraftSettings {
    pub fn new(settings: &Settings, given: &Given) -> Result<Self> {
        let is_off = settings.speculate == 0;
        let Some(name) = &settings.draft_model else { return Ok(Self { named: None, is_off }) };
        let origin = given.origin("draft_model");
        crate::model::refuse_secret(name, "draft_model", given)?;
        if is_off {
            tracing::warn!("{origin} has no effect, since {} is 0", given.origin("speculate"));
        } else if settings.multi_model {
            let fix = "pack each with its own, by `plimsoll pack --draft-model`";
            return Err(Usage(format!("{origin} is for one model; {fix}")).into());
        }
        let (model, revision) = Source::split_revision(name);
        let source =
            Source { model, revision, base: None, ..crate::model::source(settings, given)? };
        Ok(Self { named: Some(source), is_off })
    }

    /// The source that `--draft-model` names, if it is to be used.
    pub fn named(&self) -> Option<&Source> {
        self.named.as_ref().filter(|_| !self.is_off)
    }

    pub fn open_named(&self, depth: Depth) -> Result<Option<Repository>> {
        self.named().map(|source| open(source, depth)).transpose()
    }

    /// The draft model for `model`, if any. `has_engine` says whether the engine serves that. At
    /// [`Depth::Config`], which is for a plan, the tokenizers need not be there.
    pub fn open(
        &self,
        model: &Repository,
        has_engine: bool,
        depth: Depth,
    ) -> Result<Option<Arc<Draft>>> {
        if !has_engine && self.named().is_some() {
            let reason = "Python serves the model, and not the engine";
            return Err(engine::Error::from(plan::Conflict::Draft(reason.into())).into());
        }
        let folder = model.folder().map(|folder| folder.join(DRAFT_FOLDER));
        let folder =
            folder.filter(|it| has_engine && !self.is_off && it.join("config.json").is_file());
        let packed =
            folder.map(|it| Source { model: it.to_string_lossy().into(), ..Source::default() });
        let Some(source) = self.named().or(packed.as_ref()) else { return Ok(None) };
        let repository = open(source, depth)?;
        let facts = match depth {
            Depth::Config => Facts::at_hand(&repository),
            Depth::Outline | Depth::Whole => Facts::read(&repository)?,
        };
        let draft = Draft::new(repository, facts)?;
        match draft.check_vocabulary(model) {
            Err(engine::Error::Store(_)) if depth == Depth::Config => {}
            checked => checked?,
        }
        Ok(Some(Arc::new(draft)))
    }
}

fn open(source: &Source, depth: Depth) -> Result<Repository> {
    let repository = Repository::open_alone(depth, source).and_then(Repository::with_config);
    repository.context("the draft model (--draft-model) cannot be opened")
}
