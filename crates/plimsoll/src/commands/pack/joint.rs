//! `plimsoll pack --models`.

use std::path::Path;

use anyhow::{Result, bail};
use ship::{Bundle, Packing};
use store::Depth;

use super::package;
use crate::models_file::{Entry, ModelsFile};
use crate::settings::Usage;

/// `packing` is for every model, but each of its `keep` is `NAME/FILE`.
pub fn bundle(file: &ModelsFile, packing: &Packing) -> Result<Bundle> {
    if packing.code.is_some() {
        bail!(Usage("--code is for one model; put each handler in its model's code/".into()));
    }
    let kept_of = |entry: &Entry, kept: &str| {
        Some(kept.strip_prefix(&entry.name)?.strip_prefix('/')?.to_owned())
    };
    let is_stray = |kept: &&String| file.entries.iter().all(|it| kept_of(it, kept).is_none());
    if let Some(kept) = packing.keep.iter().find(is_stray) {
        bail!(Usage(format!("--keep is {kept}, which names no model; give it as NAME/FILE")));
    }
    let pack = |entry: &Entry| {
        let model_settings = entry.model_settings()?;
        let handler = entry.settings.handler.as_deref().filter(|_| entry.has_own("handler"));
        if let Some(path) = handler.filter(|it| Path::new(it).is_absolute()) {
            bail!(Usage(format!("the handler {path} would be left behind; put it in its code/")));
        }
        if entry.has_own("python") {
            tracing::warn!("{} is left out: it is this machine's", entry.given.origin("python"));
        }
        let packing = Packing {
            keep: packing.keep.iter().filter_map(|kept| kept_of(entry, kept)).collect(),
            trusts_remote_code: match entry.has_own("trust_remote_code") {
                true => entry.settings.trust_remote_code,
                false => packing.trusts_remote_code,
            },
            omits_handler: handler.map_or(packing.omits_handler, |it| it == "none"),
            adapters: model_settings.tasks.adapters.open_named(Depth::Whole)?,
            draft: model_settings.draft.open_named(Depth::Whole)?,
            ..packing.clone()
        };
        Ok((entry.folder(), package(&model_settings.source, &packing)?))
    };
    let packages = file.entries.iter().map(|entry| entry.within(|| pack(entry)));
    let packages = packages.collect::<Result<_>>()?;
    Ok(Bundle::of_several(file.location(), file.text_when_packed(), packages)?)
}
