//! How a command fails: the cause as its last line, and an exit code.

use std::process::ExitCode;

use tasks::StartError;

use crate::logs;
use crate::settings::Usage;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const DOES_NOT_FIT: u8 = 3;
const RECORDS_FAILED: u8 = 4;

/// The model does not fit. This is for a command that has already shown the plan.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DoesNotFit(pub String);

/// A batch job ran to its end, but some of its records are errors.
#[derive(Debug, thiserror::Error)]
#[error("done, but some records have an `error` in place of their answer: {0}")]
pub struct RecordsFailed(pub batch::Totals);

/// The cause on one line, and the exit code.
pub fn explain(error: &anyhow::Error) -> (String, u8) {
    let engine = match error.downcast_ref() {
        Some(StartError::Engine(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    let is_usage = error.is::<Usage>()
        || error.is::<server::TooLittleMemory>()
        || matches!(error.downcast_ref(), Some(StartError::Setting(_)))
        || matches!(error.downcast_ref(), Some(handler::StartError::Setting(_)))
        || matches!(error.downcast_ref(), Some(batch::Error::Usage(_)))
        || engine.is_some_and(engine::Error::is_usage);
    let (cause, code) = match engine {
        Some(engine::Error::DoesNotFit(plan)) => {
            logs::show_plan(plan);
            (plan.refusal(), DOES_NOT_FIT)
        }
        _ if error.is::<RecordsFailed>() => (error.to_string(), RECORDS_FAILED),
        _ if error.is::<DoesNotFit>() => (error.to_string(), DOES_NOT_FIT),
        _ => (format!("{error:#}"), if is_usage { WRONG_USAGE } else { FAILED }),
    };
    // Whoever reads a container's log reads its last line, so that one must say it all.
    (cause.lines().map(str::trim).collect::<Vec<_>>().join(" "), code)
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    let (cause, code) = explain(error);
    if logs::is_json() && tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{cause}");
    } else {
        logs::print(&format!("error: {cause}\n"));
    }
    code.into()
}
