//! How many requests a server can take at once, found as TCP finds a network's capacity.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

const FIRST_LIMIT: f64 = 2.0;

pub struct Pace {
    most: usize,
    state: Mutex<State>,
    freed: Notify,
}

struct State {
    limit: f64,
    /// Below this the limit doubles in each round trip, and above it grows by one.
    threshold: f64,
    running: usize,
    /// When the limit last fell. Requests from before then say nothing of the new one.
    lowered: Instant,
    answers: u64,
    /// When requests began to fail, if none has been answered since.
    down_since: Option<Instant>,
}

/// The right to have a request in progress.
pub struct Turn<'a> {
    pace: &'a Pace,
    began: Instant,
}

impl Pace {
    pub fn new(most: usize) -> Self {
        let threshold = most as f64;
        let lowered = Instant::now();
        let limit = FIRST_LIMIT.min(threshold);
        let state = State { limit, threshold, running: 0, lowered, answers: 0, down_since: None };
        Self { most, state: Mutex::new(state), freed: Notify::new() }
    }

    pub fn most(&self) -> usize {
        self.most
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many requests the server has answered, whether or not it liked them.
    pub fn answers(&self) -> u64 {
        self.state().answers
    }

    /// Whether a request has failed since the last answer.
    pub fn is_failing(&self) -> bool {
        self.state().down_since.is_some()
    }

    pub async fn turn(&self) -> Turn<'_> {
        loop {
            let freed = self.freed.notified();
            {
                let mut state = self.state();
                if state.running < state.limit as usize {
                    state.running += 1;
                    return Turn { pace: self, began: Instant::now() };
                }
            }
            freed.await;
        }
    }
}

impl Turn<'_> {
    /// Records an answer. Returns how long the server had been failing, if it had.
    pub fn answered(&self) -> Option<Duration> {
        let mut state = self.pace.state();
        let growth = if state.limit < state.threshold { 1.0 } else { 1.0 / state.limit };
        state.limit = (state.limit + growth).min(self.pace.most as f64);
        state.answers += 1;
        state.down_since.take().map(|since| since.elapsed())
    }

    /// Records a failure. Returns the time since the failures began.
    pub fn failed(&self) -> Duration {
        let mut state = self.pace.state();
        if self.began >= state.lowered {
            // Only the first fall says what the server can take. The rest are an outage.
            if state.down_since.is_none() {
                state.threshold = state.limit / 2.0;
            }
            (state.limit, state.lowered) = ((state.limit / 2.0).max(1.0), Instant::now());
        }
        state.down_since.get_or_insert_with(Instant::now).elapsed()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.pace.state().running -= 1;
        self.pace.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn all_turns(pace: &Pace) -> Vec<Turn<'_>> {
        std::iter::from_fn(|| pace.turn().now_or_never()).collect()
    }

    #[test]
    fn the_limit_doubles_until_a_failure_and_halves_once_for_a_burst_of_them() {
        let pace = Pace::new(100);
        let round = || {
            let turns = all_turns(&pace);
            let count = turns.len();
            turns.into_iter().for_each(|turn| _ = turn.answered());
            count
        };
        assert_eq!([round(), round(), round(), round()], [2, 4, 8, 16]);
        all_turns(&pace).into_iter().for_each(|turn| _ = turn.failed());
        assert_eq!([round(), round(), round()], [16, 16, 17]);
    }
}
