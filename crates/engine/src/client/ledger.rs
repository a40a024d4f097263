//! Every unfinished job, and which of them the engine should have. It has no clock and no I/O.
//!
//! A job that was at two deaths is a suspect. While there are suspects, they take turns to have
//! the engine to themselves. Only deaths at which a job was alone can fail it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Command, Event, Failure, Job, JobId};

use super::transcript::Transcript;

/// How long the engine may gather reports while nobody follows a job token by token.
const GATHER: Duration = Duration::from_millis(100);
/// Suspicion for running at a death. Merely waiting in the engine earns 1.
const PRESENT: usize = 2;
const SUSPECT: usize = 2 * PRESENT;
/// A suspect that generates this many tokens alone is cleared. Each later trial is twice as long.
const TRIAL_TOKENS: usize = 4;
/// A job fails once it has been alone at this many deaths with no token between them,
const DEATHS_IN_PLACE: usize = 3;
/// or at this many in all.
const DEATHS_ALONE: usize = 8;
/// Each sending of a job has an id of its own, whose low bits count the sendings.
const SENDING_BITS: u32 = u16::BITS;

/// Names a job for as long as it lives. Older jobs have lower keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u64);

/// When a job's owner needs its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    EachToken,
    AtTheEnd,
}

/// The unfinished jobs. `T` is how a job's events reach its owner.
pub struct Ledger<T> {
    entries: BTreeMap<Key, Entry<T>>,
    next_key: u64,
    has_engine: bool,
    /// The suspect that has the engine, and the count of tokens that clears it: for a beam search,
    /// the steps that are left.
    trial: Option<(Key, usize)>,
    gather: Duration,
    commands: Vec<Command>,
}

struct Entry<T> {
    owner: T,
    transcript: Transcript,
    delivery: Delivery,
    /// The grammar's mask for the job's next token.
    mask: Option<Vec<u32>>,
    place: Place,
    sendings: u16,
    record: Record,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Held,
    Sent,
    Running,
}

#[derive(Default)]
struct Record {
    suspicion: usize,
    trials: u32,
    deaths_alone: usize,
    deaths_in_place: usize,
}

impl<T> Ledger<T> {
    /// It holds every job until [`Self::engine_ready`].
    pub fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            next_key: 0,
            has_engine: false,
            trial: None,
            gather: Duration::ZERO,
            commands: Vec::new(),
        }
    }

    /// What the engine must be told, in order, after any other call.
    pub fn commands(&mut self) -> impl Iterator<Item = Command> {
        self.commands.drain(..)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Jobs that wait for an engine, or for the suspects' trials to end.
    pub fn held(&self) -> usize {
        self.entries.values().filter(|entry| entry.place == Place::Held).count()
    }

    /// Jobs that the engine has started.
    pub fn running(&self) -> usize {
        self.entries.values().filter(|entry| entry.place == Place::Running).count()
    }

    pub fn add(&mut self, job: Job, delivery: Delivery, owner: T) -> Key {
        let key = Key(self.next_key);
        self.next_key += 1;
        let entry = Entry {
            owner,
            transcript: Transcript::new(job),
            delivery,
            mask: None,
            place: Place::Held,
            sendings: 0,
            record: Record::default(),
        };
        self.entries.insert(key, entry);
        self.proceed();
        key
    }

    pub fn mask(&mut self, key: Key, words: Vec<u32>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if entry.place != Place::Held {
            self.commands.push(Command::Mask(entry.id(key), words.clone()));
        }
        entry.mask = Some(words);
    }

    /// Gives back the owner, unless the job was already over.
    pub fn cancel(&mut self, key: Key) -> Option<T> {
        self.recall(key);
        self.remove(key)
    }

    /// Takes an event from the engine, and calls `tell` unless the owner has heard it before.
    pub fn hear(&mut self, id: JobId, event: Event, tell: impl FnOnce(&mut T, Event)) {
        let key = Key(id.0 >> SENDING_BITS);
        let is_current = |entry: &&mut Entry<T>| entry.place != Place::Held && entry.id(key) == id;
        let Some(entry) = self.entries.get_mut(&key).filter(is_current) else { return };
        entry.place = Place::Running;
        if !entry.transcript.is_news(&event) {
            return;
        }
        tell(&mut entry.owner, event);
        if event.is_final() {
            self.remove(key);
        } else if let Event::Token { .. } = event {
            (entry.mask, entry.record.deaths_in_place) = (None, 0);
            if self.trial == Some((key, entry.transcript.tokens())) {
                self.clear_suspicion(key);
            }
        }
    }

    /// Notes a step that decoded. A search tells no token until its end, so its steps count
    /// instead.
    pub fn stepped(&mut self) {
        let Some((key, steps_left)) = &mut self.trial else { return };
        let is_searching =
            |entry: &Entry<T>| entry.place == Place::Running && entry.transcript.is_search();
        if self.entries.get(key).is_some_and(is_searching) {
            *steps_left -= 1;
            if let (key, 0) = (*key, *steps_left) {
                self.clear_suspicion(key);
            }
        }
    }

    /// Ends a suspect's trial, unless the job is about to end anyway.
    fn clear_suspicion(&mut self, key: Key) {
        let entry = self.entries.get_mut(&key).filter(|entry| entry.transcript.ending().is_none());
        let Some(entry) = entry else { return };
        entry.record.suspicion = SUSPECT - PRESENT;
        self.trial = None;
        if self.suspect().is_some() {
            self.recall(key);
        }
        self.proceed();
    }

    pub fn engine_ready(&mut self) {
        (self.has_engine, self.gather) = (true, Duration::ZERO);
        self.proceed();
    }

    /// Takes every job back. Gives those that are over, each with its final event.
    pub fn engine_lost(&mut self) -> Vec<(T, Event)> {
        (self.has_engine, self.trial) = (false, None);
        let was_alone = self.len() - self.held() == 1;
        let mut over = Vec::new();
        for (&key, entry) in &mut self.entries {
            entry.record.suspicion += match std::mem::replace(&mut entry.place, Place::Held) {
                Place::Held => continue,
                Place::Sent => 1,
                Place::Running => PRESENT,
            };
            let fails = was_alone && entry.record.should_fail();
            let failure = fails.then_some(Event::Failed(Failure::EngineLost));
            over.extend(entry.transcript.ending().or(failure).map(|event| (key, event)));
        }
        over.into_iter().filter_map(|(key, event)| Some((self.remove(key)?, event))).collect()
    }

    pub fn suspects(&self) -> usize {
        self.entries.values().filter(|entry| entry.is_suspect()).count()
    }

    fn suspect(&self) -> Option<Key> {
        self.entries.iter().find(|(_, entry)| entry.is_suspect()).map(|(&key, _)| key)
    }

    fn remove(&mut self, key: Key) -> Option<T> {
        let entry = self.entries.remove(&key)?;
        self.trial.take_if(|(tried, _)| *tried == key);
        self.proceed();
        Some(entry.owner)
    }

    /// Takes a job back from the engine.
    fn recall(&mut self, key: Key) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if std::mem::replace(&mut entry.place, Place::Held) != Place::Held {
            self.commands.push(Command::Cancel(entry.id(key)));
        }
    }

    /// Sends the oldest suspect, or if there is none every job that is held. Suspects arise only
    /// at a death, so the engine has no other job when one is sent.
    fn proceed(&mut self) {
        if !self.has_engine || self.trial.is_some() || self.entries.is_empty() {
            return;
        }
        // A job that has seen a death must not lose the tokens that led up to the next one.
        let is_followed =
            |entry: &Entry<T>| entry.delivery == Delivery::EachToken || entry.record.suspicion > 0;
        let gather = if self.entries.values().any(is_followed) { Duration::ZERO } else { GATHER };
        if std::mem::replace(&mut self.gather, gather) != gather {
            self.commands.push(Command::Coalesce(gather));
        }
        let suspect = self.suspect();
        for (&key, entry) in &mut self.entries {
            if suspect == Some(key) {
                let length = TRIAL_TOKENS << entry.record.trials.min(20);
                self.trial = Some((key, entry.transcript.tokens() + length));
                entry.record.trials += 1;
            } else if suspect.is_some() || entry.place != Place::Held {
                continue;
            }
            (entry.place, entry.sendings) = (Place::Sent, entry.sendings.wrapping_add(1));
            let id = entry.id(key);
            self.commands.push(Command::Submit(id, entry.transcript.resume()));
            self.commands.extend(entry.mask.clone().map(|words| Command::Mask(id, words)));
        }
    }
}

impl<T> Entry<T> {
    fn id(&self, key: Key) -> JobId {
        JobId(key.0 << SENDING_BITS | u64::from(self.sendings))
    }

    fn is_suspect(&self) -> bool {
        self.record.suspicion >= SUSPECT
    }
}

impl Record {
    /// Notes a death at which the job was alone, and says whether that was one too many. The
    /// deaths that make a job a suspect never count, however few other jobs there were.
    fn should_fail(&mut self) -> bool {
        if self.trials > 0 {
            self.deaths_alone += 1;
            self.deaths_in_place += 1;
        }
        self.deaths_in_place >= DEATHS_IN_PLACE || self.deaths_alone >= DEATHS_ALONE
    }
}
