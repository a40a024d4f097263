//! How a command fails: the cause as its last line, and an exit code.

use std::io::Write;
use std::process::ExitCode;

use tasks::StartError;

use crate::logs;
use crate::settings::Usage;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const DOES_NOT_FIT: u8 = 3;

pub fn report(error: &anyhow::Error) -> ExitCode {
    let engine = match error.downcast_ref() {
        Some(StartError::Engine(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    let is_usage = error.is::<Usage>()
        || error.is::<server::TooLittleMemory>()
        || matches!(error.downcast_ref(), Some(StartError::Setting(_)))
        || engine.is_some_and(engine::Error::is_usage);
    let (cause, code) = match engine {
        Some(engine::Error::DoesNotFit(plan)) => {
            logs::show_plan(plan);
            (shortfall(plan), DOES_NOT_FIT)
        }
        _ => (format!("{error:#}"), if is_usage { WRONG_USAGE } else { FAILED }),
    };
    // Whoever reads a container's log reads its last line, so that one must say it all.
    let cause = cause.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    if logs::is_json() && tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{cause}");
    } else {
        let _ = writeln!(std::io::stderr(), "error: {cause}");
    }
    code.into()
}

fn shortfall(plan: &engine::Plan) -> String {
    let [needed, capacity] = [plan.host.planned_bytes, plan.host.capacity_bytes].map(engine::Bytes);
    let fixes: Vec<_> = plan.fixes.iter().map(|fix| fix.flags.join(" ")).collect();
    let cure = if fixes.is_empty() { "" } else { "; it fits with " };
    format!("the model does not fit: it needs {needed} of {capacity}{cure}{}", fixes.join(", or "))
}
