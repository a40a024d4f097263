//! A running server or a SageMaker endpoint as a job's target.
//!
//! A failure is the record's only if it recurs while the record has a working server to itself. Any
//! other is waited out, however many times the record has to be sent. No reply counts until it is
//! known to come from the model that gave the others.

mod identity;
mod pace;
mod reply;
mod wire;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::Either;
use serde_json::{Map, Value, json};
use tokio::sync::{Mutex, RwLock};

pub use wire::Address;

use crate::answer::{Answer, Fault};
use crate::error::{Error, Result, difference};
use crate::input::Request;
use identity::Identity;
use pace::{Pace, Turn};
use reply::Reply;
use wire::Wire;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// After this many failures, a record is sent only while no other is in progress.
const FAILURES_IN_COMPANY: u32 = 2;
/// The strikes that make a record an error. A failure is one, and a costly failure more.
const STRIKES: u32 = 4;
/// Failing this long is worth a line in the log.
const NOTABLE: Duration = Duration::from_secs(2);
/// A request that shows whether the server is up, or takes a seed.
const PROBE: &str = r#"{"inputs":"Hello","parameters":{"max_new_tokens":1}}"#;
const SEEDED_PROBE: &str = r#"{"inputs":"Hello","parameters":{"max_new_tokens":1,"seed":1}}"#;

pub struct Remote {
    wire: Wire,
    pace: Pace,
    /// The longest outage that is waited out.
    patience: Duration,
    /// Each request holds this, and that of a suspect holds it alone.
    floor: RwLock<()>,
    /// From `/info`, or else from the job's progress or its first answer.
    identity: OnceLock<Identity>,
    /// If the server has `/info`: when the latest request for it began, that showed `identity`.
    confirmed: Option<Mutex<Instant>>,
    /// Unset until the server has shown it.
    takes_seeds: OnceLock<bool>,
    is_reported_down: AtomicBool,
}

/// What a server tells of itself.
pub struct Description {
    /// What decides the server's answers, which a resumed job compares.
    pub identity: Value,
    pub has_handler: bool,
    /// Set if it is Plimsoll's engine that answers, and the server is one that knows `whole_answers`.
    pub task: Option<String>,
    pub chat_markers: Option<Vec<String>>,
}

impl Remote {
    /// `most` requests are in progress at once, if the server keeps up with them.
    pub fn new(address: Address, most: usize, patience: Duration) -> Result<Self> {
        Ok(Self {
            wire: Wire::new(address)?,
            pace: Pace::new(most),
            patience,
            floor: RwLock::new(()),
            identity: OnceLock::new(),
            confirmed: None,
            takes_seeds: OnceLock::new(),
            is_reported_down: false.into(),
        })
    }

    pub(crate) fn width(&self) -> usize {
        self.pace.most()
    }

    /// Asks the server what it serves. A server that says which model it has may move to a new
    /// address.
    pub async fn describe(&mut self) -> Result<Description> {
        while !self.wire.is_endpoint() {
            let turn = self.pace.turn().await;
            let info = match self.info().await {
                Ok(info) if info["model_id"].is_string() => info,
                Err(Reply::Busy { cause, retry_after }) => {
                    self.pause(turn, &cause, retry_after, 0).await?;
                    continue;
                }
                // A gateway says this while the server behind it is away.
                Err(Reply::Failure(cause) | Reply::Timeout(cause))
                    if cause.starts_with("status 502") || cause.starts_with("status 504") =>
                {
                    self.pause(turn, &cause, Duration::ZERO, 0).await?;
                    continue;
                }
                _ => break,
            };
            self.identity = Identity::of_info(&info).into();
            self.confirmed = Some(Instant::now().into());
            let identity = json!({
                "the server's model": [info["model_id"], info["model_sha"]],
                "the server's precision": info["plan"]["precision"],
                "the server's task": info["task"],
                "the server's dialect": info["dialect"],
            });
            return Ok(Description {
                identity,
                has_handler: info["serving"]["handler"].is_string(),
                task: info["task"]
                    .as_str()
                    .filter(|_| info.get("chat_markers").is_some() && info["plan"].is_object())
                    .map(String::from),
                chat_markers: serde_json::from_value(info["chat_markers"].clone()).ok(),
            });
        }
        Ok(Description {
            identity: json!({"the server": self.wire.name()}),
            has_handler: false,
            task: None,
            chat_markers: None,
        })
    }

    async fn info(&self) -> std::result::Result<Value, Reply> {
        let info: Value = match self.wire.info().await {
            Reply::Answer(answer) => serde_json::from_str(&answer.json).unwrap_or_default(),
            other => return Err(other),
        };
        if info.get("model_fingerprint").is_some_and(Value::is_null) {
            return Err(Reply::busy("it is still computing its model's fingerprint"));
        }
        Ok(info)
    }

    /// The rest of what decides the answers, once it is known. Unless the server has said
    /// otherwise, that is what the job has `saved`.
    pub(crate) fn details(&self, saved: Option<&Map<String, Value>>) -> Option<Map<String, Value>> {
        if let Some(saved) = saved {
            self.identity.get_or_init(|| Identity(saved.clone()));
        }
        self.identity.get().map(|identity| identity.0.clone())
    }

    pub(crate) async fn answer(&self, request: Request) -> std::result::Result<Answer, Fault> {
        let mut pauses = 0;
        let mut failures = 0;
        let mut strikes = 0;
        loop {
            let turn = self.pace.turn().await;
            let is_suspect = failures >= FAILURES_IN_COMPANY;
            let floor = match is_suspect {
                true => Either::Left(self.floor.write().await),
                false => Either::Right(self.floor.read().await),
            };
            let is_on_trial = is_suspect && (!self.pace.is_failing() || self.probe(&turn).await);
            let (cause, strike) = match self.send(&request).await {
                Reply::Answer(answer) => {
                    self.answered(&turn);
                    return Ok(answer);
                }
                Reply::Refusal(problem) => {
                    self.answered(&turn);
                    return Err(Fault::Record(problem));
                }
                Reply::OtherModel(change) => {
                    return Err(Fault::Job(Error::OtherModel(format!(
                        "{} serves another model than the job's answers are from: {change}. Put \
                         that one back, or choose another --output",
                        self.wire.name()
                    ))));
                }
                Reply::Busy { cause, retry_after } => {
                    drop(floor);
                    self.pause(turn, &cause, retry_after, pauses).await.map_err(Fault::Job)?;
                    pauses += 1;
                    continue;
                }
                Reply::Denial(cause) if self.pace.answers() == 0 && !self.probe(&turn).await => {
                    return Err(Fault::Job(Error::cannot("use", self.wire.name(), cause)));
                }
                // An endpoint that has answered, and is now unknown, is being deployed anew.
                Reply::Denial(cause) | Reply::Failure(cause) => (cause, u32::from(is_on_trial)),
                Reply::Timeout(cause) => (cause, STRIKES * u32::from(is_on_trial)),
                Reply::Death(cause) => (cause, STRIKES / 2),
            };
            // Before the floor is free, so that the next suspect does not trust a broken server.
            turn.failed();
            drop(floor);
            failures += 1;
            strikes += strike;
            if strikes >= STRIKES {
                return Err(Fault::Record(format!("the server keeps failing on it: {cause}")));
            }
            self.pause(turn, &cause, Duration::ZERO, pauses).await.map_err(Fault::Job)?;
            pauses += 1;
        }
    }

    /// Whether the server answers something harmless.
    async fn probe(&self, turn: &Turn<'_>) -> bool {
        let is_up = self.wire.post(PROBE.into(), None).await.0.is_verdict();
        if is_up {
            self.answered(turn);
        }
        is_up
    }

    /// Sends a record, without its seed if the server takes none. A refusal that speaks of a seed
    /// does not show that, since it may quote the record.
    async fn send(&self, request: &Request) -> Reply {
        let unseeded = || Request { seed: None, ..request.clone() };
        if request.seed.is_none() || self.takes_seeds.get() == Some(&false) {
            return self.post(unseeded()).await;
        }
        let reply = self.post(request.clone()).await;
        let may_be_the_seed = matches!(&reply, Reply::Refusal(problem) if problem.contains("seed"));
        if matches!(reply, Reply::Answer(_))
            || may_be_the_seed
                && self.takes_seeds.get().is_none()
                && matches!(self.wire.post(SEEDED_PROBE.into(), None).await.0, Reply::Answer(_))
        {
            self.takes_seeds.get_or_init(|| true);
        }
        if !may_be_the_seed || self.takes_seeds.get() == Some(&true) {
            return reply;
        }
        let reply = self.post(unseeded()).await;
        if matches!(reply, Reply::Answer(_)) && self.takes_seeds.set(false).is_ok() {
            tracing::warn!("the server takes no `seed`, so samples will not repeat");
        }
        reply
    }

    /// An answer or a refusal is given only if it is the job's model's.
    async fn post(&self, request: Request) -> Reply {
        let body = tasks::python_json::to_string(&request.into_body());
        let expected = self.identity.get().and_then(Identity::fingerprint);
        let (reply, fingerprint) = self.wire.post(body, expected).await;
        let checked = match (&reply, fingerprint.as_deref(), &self.confirmed) {
            _ if !reply.is_verdict() => Ok(()),
            (_, None, Some(confirmed)) => self.confirm(confirmed).await,
            // SageMaker passes on no header of a refusal.
            (Reply::Refusal(_), None, None) => Ok(()),
            (_, fingerprint, _) => {
                let known = self.identity.get_or_init(|| Identity::of_fingerprint(fingerprint));
                self.compare(&known.clone().with_fingerprint(fingerprint))
            }
        };
        checked.err().unwrap_or(reply)
    }

    /// Asks `/info` whether the model is still the same. One request serves all the replies that
    /// had come before it began.
    async fn confirm(&self, confirmed: &Mutex<Instant>) -> std::result::Result<(), Reply> {
        let replied = Instant::now();
        let mut confirmed = confirmed.lock().await;
        if *confirmed <= replied {
            let began = Instant::now();
            let info = match self.info().await {
                Ok(info) => info,
                // A server that has lost its `/info` is another.
                Err(Reply::Denial(_) | Reply::Refusal(_)) => Value::Null,
                Err(_) => return Err(Reply::busy("its /info does not say which model it has")),
            };
            self.compare(&Identity::of_info(&info))?;
            *confirmed = began;
        }
        Ok(())
    }

    fn compare(&self, now: &Identity) -> std::result::Result<(), Reply> {
        let change = self.identity.get().and_then(|known| difference(&known.0, &now.0));
        change.map_or(Ok(()), |change| Err(Reply::OtherModel(change)))
    }

    fn answered(&self, turn: &Turn) {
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
