//! What a server tells of its model, so that a caller notices when it has become another.

use anyhow::Result;
use handler::{Files, Runner, Served, Serving};
use serde_json::{Value, json};
use server::Fingerprint;
use store::Checkpoint;

/// The engine's weights. They are noted before the load, so that a later write is not taken for
/// what was loaded. A Hub model's commit stands for its files.
pub fn weights(files: &Files, serving: &Serving) -> Option<Checkpoint> {
    // The load reports weights that cannot be read.
    (serving.is_planned() && files.0.version().is_none()).then(|| files.0.checkpoint().ok())?
}

/// For a model that has started, with the `settings` that change its answers. It depends on no
/// path, so copies of a model have the same.
pub fn of(
    files: &Files,
    weights: Option<Checkpoint>,
    serving: &Serving,
    served: &Served,
    settings: Value,
) -> Result<Fingerprint> {
    let mut paths = Vec::new();
    if let Some(weights) = &weights {
        // Python files are read only to look for hooks.
        for name in files.0.account().files().iter().filter(|name| !name.ends_with(".py")) {
            paths.extend(files.0.file(name)?.filter(|path| !weights.files().contains(path)));
        }
    } else {
        // A folder that is too large to list can still be served.
        paths = files.loadable().unwrap_or_default();
    }
    if let Some(script) = &serving.script {
        paths.extend(script.companions(files).unwrap_or_default().into_values());
        paths.push(script.path(files));
    }
    paths.retain(|path| std::fs::File::open(path).is_ok());
    let others = Checkpoint::new(paths)?;
    let pipeline = match &serving.runner {
        Runner::Fallback { task, .. } => Some(task),
        Runner::Engine | Runner::Script => None,
    };
    let engine = served.service().map(|service| {
        let model = &service.model;
        let long_input = format!("{:?}", model.settings.long_input);
        let mut all = vec![model.task.to_string(), model.dialect.to_string(), long_input];
        all.extend(model.settings.sentences.describe());
        all
    });
    let base = files.0.parts().and_then(|(_, base)| base.commit());
    let identity = json!([files.commit(), base, engine, pipeline, settings]);
    Ok(Fingerprint::new(move || {
        let mut contents: Vec<_> =
            weights.iter().chain([&others]).flat_map(Checkpoint::contents).collect();
        contents.sort();
        contents.dedup();
        batch::digest(&json!([identity, contents]).to_string())
    }))
}
