//! Watches a resource while SageMaker works on it.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::resource::Resource;
use crate::{Interrupts, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// Gives `judge` the status and the description, until it has a result or the resource is gone.
///
/// An outage is waited out, since the work goes on without us.
pub fn watch<T>(
    resource: &Resource,
    interrupts: &Interrupts,
    mut judge: impl FnMut(&str, &Value) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    let mut reported = (String::new(), start);
    loop {
        let news = match resource.describe() {
            Ok(None) => return Ok(None),
            Ok(Some(description)) => {
                let status = resource.status(&description);
                if let Some(result) = judge(status, &description)? {
                    return Ok(Some(result));
                }
                format!("{resource} is {}", resource.api.quote(status))
            }
            Err(refusal) if refusal.may_pass() => format!("{refusal}; still waiting"),
            Err(refusal) => return Err(refusal.into()),
        };
        if news != reported.0 || reported.1.elapsed() >= REPORT_EVERY {
            let seconds = start.elapsed().as_secs();
            tracing::info!("{news}, after {}:{:02}", seconds / 60, seconds % 60);
            reported = (news, Instant::now());
        }
        interrupts.sleep(pause)?;
        pause = LONGEST_PAUSE.min(pause.mul_f64(1.5));
    }
}
