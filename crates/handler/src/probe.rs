//! Asking Python whether the fallback could load a model, before any weight is fetched.

use crate::{Files, Imported, Runner, Script, Serving, Settings, StartError};

/// Fails as a start on this machine would, where [`Imported::probe`] asks the same. It blocks,
/// reads no weights, and runs neither the model's code nor its script.
///
/// It passes a model that the fallback does not serve, and one whose `requirements.txt` may yet
/// bring what is lacking.
pub fn probe_fallback(
    files: &Files,
    serving: &Serving,
    settings: &Settings,
) -> Result<(), StartError> {
    let Runner::Fallback { task, .. } = &serving.runner else { return Ok(()) };
    if files.commit().is_none() && files.0.has(Script::requirements(serving.script.as_ref()))? {
        return Ok(());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| StartError::Failed(error.to_string()))?;
    runtime.block_on(async {
        let purpose = "the fallback needs it, with torch and transformers";
        Imported::start(files, None, settings.clone(), purpose).await?.probe(files, task).await
    })
}
