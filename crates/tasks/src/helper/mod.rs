//! Runs grammars and chat templates in a model's two helper processes.
//!
//! All work starts in the *quick* helper, where a call gets little time, so that nobody waits long
//! there. Work that passes either of its caps moves for good to the *slow* helper, which has the
//! caps that the operator set. Only what passes those, with the helper to itself, is refused.

mod parsers;
pub mod work;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use engine::Bytes;
use engine::helper::{CODE_BYTES, Failure, Helper};
use tokio::sync::{Mutex, MutexGuard, OwnedSemaphorePermit, Semaphore, oneshot};

use self::work::{Reply, Request, TextWork, Vocabulary};
use crate::error::{Error, ErrorKind};

/// The processor time for a call to the quick helper. An ordinary one takes a hundredth of it.
const QUICK_TIME: Duration = Duration::from_millis(if cfg!(debug_assertions) { 200 } else { 100 });
/// The bytes for each token of the vocabulary in the quick helper's tables, which have shortcuts
/// for the tokens of JSON strings, and in the slow helper's, which have none.
const QUICK_TABLE_BYTES: usize = 384;
const SLOW_TABLE_BYTES: usize = 128;
/// What building the latter takes, before any grammar has a use for the cap.
const BUILDING_BYTES: usize = 256;
/// Shortcuts take most of the time of a start. After a death they wait for this many masks, so that
/// a helper which is killed again and again stays quick to replace.
const MASKS_BEFORE_SHORTCUTS: usize = 256;
/// What an ordinary grammar holds while its sequences run.
const GRAMMAR_BYTES: usize = 160 << 10;

/// What one grammar or chat may take: `--helper-memory` and `--helper-timeout`.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub bytes: usize,
    pub time: Duration,
    /// False if the plan has no room for the quick helper.
    pub has_quick: bool,
}

impl Default for Caps {
    fn default() -> Self {
        Self { bytes: 20 << 20, time: Duration::from_secs(5), has_quick: true }
    }
}

impl Caps {
    /// The memory caps of the quick and the slow helper. `vocabulary` is given if there are
    /// grammars. Chats alone need no quick helper, since a template's steps are limited.
    fn of_each(self, vocabulary: Option<usize>) -> (Option<usize>, usize) {
        let quick = vocabulary
            .filter(|_| self.has_quick)
            .map(|tokens| self.bytes / 2 + tokens * QUICK_TABLE_BYTES);
        let tokens = vocabulary.unwrap_or(0);
        (quick, self.bytes.saturating_add(tokens * SLOW_TABLE_BYTES).max(tokens * BUILDING_BYTES))
    }

    /// The most that a model's helpers hold.
    pub(crate) fn planned_bytes(self, vocabulary: Option<usize>) -> usize {
        let (quick, slow) = self.of_each(vocabulary);
        slow.saturating_add(CODE_BYTES + quick.map_or(0, |quick| quick + CODE_BYTES))
    }
}

pub struct Helpers {
    caps: Caps,
    quick: Option<mpsc::Sender<Job>>,
    slow: mpsc::Sender<Job>,
    /// A permit for each grammar that the quick helper has room for.
    places: Arc<Semaphore>,
    /// One for each power of two of bytes: see [`Self::run_new`].
    turns: [Mutex<()>; usize::BITS as usize],
}

type Job = Box<dyn FnOnce(&mut Session) + Send>;

/// A helper, for the length of one job.
pub struct Session {
    helper: Helper<TextWork>,
    is_quick: bool,
    full_time: Duration,
    has_died: bool,
}

impl Session {
    pub fn new(cap: usize, is_quick: bool, full_time: Duration) -> Self {
        Self { helper: Helper::new(cap), is_quick, full_time, has_died: false }
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply, Failure> {
        let time = if self.is_quick { QUICK_TIME.min(self.full_time) } else { self.full_time };
        self.helper.call(request, time).inspect_err(|_| self.has_died = true)
    }

    pub fn send_vocabulary(&mut self, vocabulary: Arc<Vocabulary>) -> Result<Reply, Failure> {
        let masks = if self.has_died { MASKS_BEFORE_SHORTCUTS } else { 0 };
        let shortcuts_after = self.is_quick.then_some(masks);
        self.prepare(&Request::Vocabulary { vocabulary, shortcuts_after })
    }

    /// Sends something of the model's, whose time is no request's fault.
    pub fn prepare(&mut self, request: &Request) -> Result<Reply, Failure> {
        self.helper.call(request, self.full_time.max(Caps::default().time))
    }
}

/// One grammar or chat, as the helpers know it.
pub struct Subject {
    /// What messages call it, and how a caller can make it take less.
    name: &'static str,
    remedy: &'static str,
    is_slow: AtomicBool,
    _place: Option<OwnedSemaphorePermit>,
}

impl Subject {
    pub fn new(name: &'static str, remedy: &'static str) -> Self {
        Self { name, remedy, is_slow: false.into(), _place: None }
    }
}

impl Helpers {
    /// Starts no process yet.
    pub fn new(caps: Caps, vocabulary: Option<usize>) -> io::Result<Self> {
        let (quick, slow) = caps.of_each(vocabulary);
        let attend = |cap, is_quick| {
            let (sender, jobs) = mpsc::channel::<Job>();
            let mut session = Session::new(cap, is_quick, caps.time);
            let work = move || jobs.iter().for_each(|job| job(&mut session));
            thread::Builder::new().name("helper".into()).spawn(work).map(|_| sender)
        };
        Ok(Self {
            caps,
            quick: quick.map(|cap| attend(cap, true)).transpose()?,
            slow: attend(slow, false)?,
            places: Arc::new(Semaphore::new(caps.bytes / 2 / GRAMMAR_BYTES)),
            turns: std::array::from_fn(|_| Mutex::new(())),
        })
    }

    /// For a subject that stays in a helper between jobs. Once the quick helper is full, more go to
    /// the slow one, which is better than to kill the quick one with their number.
    pub fn admit(&self, subject: Subject) -> Subject {
        let place = Arc::clone(&self.places).try_acquire_owned().ok();
        Subject { is_slow: place.is_none().into(), _place: place, ..subject }
    }

    /// Runs a job, which may be called again after a helper has died.
    pub async fn run(&self, subject: &Subject, job: impl Calls) -> Result<Reply, Error> {
        self.run_holding(None, subject, job).await
    }

    /// Runs the first job of a subject of this size. Those of like size take turns at the quick
    /// helper, so a crowd of slow ones delays others as little as a single one does.
    pub async fn run_new(
        &self,
        subject: &Subject,
        bytes: usize,
        job: impl Calls,
    ) -> Result<Reply, Error> {
        // The few copies that work makes of anything larger could fill the quick helper.
        subject.is_slow.fetch_or(bytes > self.caps.bytes / 16, Relaxed);
        let turn = self.turns[bytes.max(1).ilog2() as usize].lock().await;
        self.run_holding(Some(turn), subject, job).await
    }

    async fn run_holding(
        &self,
        turn: Option<MutexGuard<'_, ()>>,
        subject: &Subject,
        job: impl Calls,
    ) -> Result<Reply, Error> {
        let job = Arc::new(job);
        if let Some(quick) = self.quick.as_ref().filter(|_| !subject.is_slow.load(Relaxed)) {
            let job = Arc::clone(&job);
            match submit(quick, move |session| job(session)).await {
                Ok(reply) => return Ok(reply),
                Err(_) => subject.is_slow.store(true, Relaxed),
            }
        }
        drop(turn);
        let alone_if_need_be = move |session: &mut Session| {
            let was_used = session.helper.is_running();
            match job(session) {
                // What others left in the helper may have filled it.
                Err(Failure::Memory) if was_used => job(session),
                Err(Failure::Lost(_)) => job(session),
                outcome => outcome,
            }
        };
        submit(&self.slow, alone_if_need_be).await.map_err(|it| self.refusal(subject, it))
    }

    /// Frees what either helper keeps for a sequence.
    pub fn forget(&self, sequence: u64) {
        for queue in self.quick.iter().chain([&self.slow]) {
            drop(queue.send(Box::new(move |session| {
                if session.helper.is_running() {
                    drop(session.ask(&Request::Forget(sequence)));
                }
            })));
        }
    }

    fn refusal(&self, Subject { name, remedy, .. }: &Subject, failure: Failure) -> Error {
        let (need, flag) = match failure {
            Failure::Memory => (format!("{} of memory", Bytes(self.caps.bytes)), "--helper-memory"),
            Failure::Time => {
                (format!("{:?} of processor time", self.caps.time), "--helper-timeout")
            }
            Failure::Lost(cause) => {
                return Error::new(ErrorKind::Generation, format!("{name} failed: {cause}"));
            }
        };
        Error::invalid(format!("{name} needs more than its cap of {need}"))
            .fix(format!("{remedy}, or raise {flag}."))
    }
}

/// A job: a few calls to a helper, the last of which gives the reply.
pub trait Calls: Fn(&mut Session) -> Result<Reply, Failure> + Send + Sync + 'static {}

impl<F: Fn(&mut Session) -> Result<Reply, Failure> + Send + Sync + 'static> Calls for F {}

async fn submit(queue: &mpsc::Sender<Job>, job: impl Calls) -> Result<Reply, Failure> {
    let (sender, outcome) = oneshot::channel();
    drop(queue.send(Box::new(move |session| {
        if !sender.is_closed() {
            drop(sender.send(job(session)));
        }
    })));
    outcome.await.unwrap_or_else(|_| Err(Failure::Lost("the helper's thread has ended".into())))
}
