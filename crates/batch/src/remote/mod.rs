//! A running server or a SageMaker endpoint as a job's target.
//!
//! A failure is the record's only if it recurs while the server answers others. Any other is
//! waited out, however many times the record has to be sent.

mod pace;
mod reply;
mod wire;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

pub use wire::Address;

use crate::answer::{Answer, Fault};
use crate::error::{Error, Result};
use crate::input::Request;
use pace::{Pace, Turn};
use reply::Reply;
use wire::Wire;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How many failures make a record an error. One counts only if the server has answered another
/// record since the last.
const STRIKES: u32 = 6;
/// Failing this long is worth a line in the log.
const NOTABLE: Duration = Duration::from_secs(2);
/// A request that shows whether the server is up, for when no other record is left to show it.
const PROBE: &str = r#"{"inputs":"Hello","parameters":{"max_new_tokens":1}}"#;

pub struct Remote {
    wire: Wire,
    pace: Pace,
    /// The longest outage that is waited out.
    patience: Duration,
    takes_seeds: AtomicBool,
    is_reported_down: AtomicBool,
}

/// What a server tells of itself.
pub struct Description {
    /// Everything that decides the server's answers, which a resumed job compares.
    pub identity: Value,
    pub has_handler: bool,
}

impl Remote {
    /// `most` requests are in progress at once, if the server keeps up with them.
    pub fn new(address: Address, most: usize, patience: Duration) -> Result<Self> {
        let wire = Wire::new(address)?;
        let pace = Pace::new(most);
        Ok(Self { wire, pace, patience, takes_seeds: true.into(), is_reported_down: false.into() })
    }

    pub(crate) fn width(&self) -> usize {
        self.pace.most()
    }

    /// Asks the server what it serves. A server that says which model it has may move to a new
    /// address.
    pub async fn describe(&self) -> Result<Description> {
        while !self.wire.is_endpoint() {
            let turn = self.pace.turn().await;
            let info: Value = match self.wire.info().await {
                Reply::Answer(answer) => serde_json::from_str(&answer.json).unwrap_or_default(),
                Reply::Busy { cause, retry_after } => {
                    self.pause(turn, &cause, retry_after, 0).await?;
                    continue;
                }
                _ => break,
            };
            if !info["model_id"].is_string() {
                break;
            }
            let identity = json!({
                "the server's model": [info["model_id"], info["model_sha"]],
                "the server's precision": info["plan"]["precision"],
                "the server's task": info["task"],
                "the server's dialect": info["dialect"],
            });
            return Ok(Description {
                identity,
                has_handler: info["serving"]["handler"].is_string(),
            });
        }
        Ok(Description { identity: json!({"the server": self.wire.name()}), has_handler: false })
    }

    pub(crate) async fn answer(&self, mut request: Request) -> std::result::Result<Answer, Fault> {
        let mut failures = 0;
        let mut strikes = 0;
        let mut answers_then = None;
        loop {
            let turn = self.pace.turn().await;
            let is_up = answers_then.is_some_and(|then| self.pace.answers() > then);
            request.seed = request.seed.filter(|_| self.takes_seeds.load(Relaxed));
            let (cause, retry_after) = match self
                .wire
                .post(tasks::python_json::to_string(&request.clone().into_body()))
                .await
            {
                Reply::Answer(answer) => {
                    self.answered(turn);
                    return Ok(answer);
                }
                Reply::Refusal(problem) if request.seed.is_some() && problem.contains("seed") => {
                    if self.takes_seeds.swap(false, Relaxed) {
                        tracing::warn!("the server takes no `seed`, so samples will not repeat");
                    }
                    continue;
                }
                Reply::Refusal(problem) => {
                    self.answered(turn);
                    return Err(Fault::Record(problem));
                }
                Reply::Denial(cause) if self.pace.answers() == 0 => {
                    return Err(Fault::Job(Error::cannot("use", self.wire.name(), cause)));
                }
                // An endpoint that has answered, and is now unknown, is being deployed anew.
                Reply::Denial(cause) => (cause, Duration::ZERO),
                Reply::Busy { cause, retry_after } => (cause, retry_after),
                Reply::Failure(cause) => {
                    strikes += u32::from(is_up);
                    if strikes == STRIKES {
                        return Err(Fault::Record(format!(
                            "the server keeps failing on it: {cause}"
                        )));
                    }
                    answers_then = Some(self.pace.answers());
                    (cause, Duration::ZERO)
                }
            };
            self.pause(turn, &cause, retry_after, failures).await.map_err(Fault::Job)?;
            failures += 1;
            if failures > 2 && answers_then == Some(self.pace.answers()) {
                let turn = self.pace.turn().await;
                if let Reply::Answer(_) | Reply::Refusal(_) = self.wire.post(PROBE.into()).await {
                    self.answered(turn);
                }
            }
        }
    }

    fn answered(&self, turn: Turn) {
        if let Some(down) = turn.answered()
            && self.is_reported_down.swap(false, Relaxed)
        {
            tracing::info!("{} answers again, after {down:.0?}", self.wire.name());
        }
    }

    /// Waits after a failure: longer for a record that has failed often, and in a long outage.
    async fn pause(
        &self,
        turn: Turn<'_>,
        cause: &str,
        asked: Duration,
        failures: u32,
    ) -> Result<()> {
        let down = turn.failed();
        let patience = self.patience;
        let name = self.wire.name();
        if down > patience {
            let fix = format!("it has failed for over --patience, {patience:?}: {cause}");
            return Err(Error::cannot("use", name, fix));
        }
        if down > NOTABLE && !self.is_reported_down.swap(true, Relaxed) {
            tracing::warn!("{name} is failing, and will be tried for up to {patience:?}: {cause}");
        }
        // Keeping the turn stops other records from knocking in this one's place.
        let shared = (down / 4).max(FIRST_PAUSE).min(LONGEST_PAUSE);
        tokio::time::sleep(shared.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        drop(turn);
        let own =
            (FIRST_PAUSE * (1 << failures.min(7))).min(LONGEST_PAUSE).mul_f64(fastrand::f64());
        tokio::time::sleep(own.max(asked.min(6 * LONGEST_PAUSE))).await;
        Ok(())
    }
}
