//! Tells an engine that has hung from one that is in a long step.
//!
//! A step can take minutes, but it uses the processor all the while. So silence with no use of
//! the processor is a hang within seconds, and only an endless loop has to run into the timeout.
//! Time is counted in checks, so a machine that was suspended finds nothing overdue.

use std::time::Duration;

pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const FROZEN_AT_WORK: Duration = Duration::from_secs(4);
/// How long a loading engine may use no processor time. It waits for disks, which may be across a
/// network.
const FROZEN_LOADING: Duration = Duration::from_secs(60);

pub struct Watchdog {
    frozen_limit: Duration,
    silence_limit: Duration,
    frames: u64,
    ticks: Option<u64>,
    silent: Duration,
    frozen: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    /// The engine has just fallen silent. If that is for lack of work, it will answer a ping.
    Silent,
    Hung(String),
}

impl Watchdog {
    pub fn working(step_timeout: Duration) -> Self {
        let (frames, ticks, silent, frozen) = Default::default();
        let frozen_limit = FROZEN_AT_WORK;
        Self { frozen_limit, silence_limit: step_timeout, frames, ticks, silent, frozen }
    }

    pub fn loading() -> Self {
        Self { frozen_limit: FROZEN_LOADING, ..Self::working(Duration::MAX) }
    }

    /// Judges the engine by how many frames it has sent so far and, where that can be read, by its
    /// processor time in `ticks`.
    pub fn check(&mut self, frames: u64, ticks: impl FnOnce() -> Option<u64>) -> Liveness {
        if std::mem::replace(&mut self.frames, frames) != frames {
            (self.ticks, self.silent, self.frozen) = Default::default();
            return Liveness::Alive;
        }
        let before = std::mem::replace(&mut self.ticks, ticks());
        let is_frozen = before.is_some() && before == self.ticks;
        self.frozen = if is_frozen { self.frozen + CHECK_INTERVAL } else { Duration::ZERO };
        self.silent += CHECK_INTERVAL;
        if self.silent == CHECK_INTERVAL {
            Liveness::Silent
        } else if self.frozen >= self.frozen_limit {
            Liveness::Hung(format!("it hung, using no processor time for {:?}", self.frozen))
        } else if self.silent > self.silence_limit {
            let limit = self.silence_limit;
            Liveness::Hung(format!("it hung, in a step that outlasted --step-timeout ({limit:?})"))
        } else {
            Liveness::Alive
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of the check that finds a hang, and its cause.
    fn hang(
        frames: impl Fn(u64) -> u64,
        ticks: impl Fn(u64) -> Option<u64>,
    ) -> Option<(u64, String)> {
        let mut watchdog = Watchdog::working(Duration::from_secs(60));
        (1..1000).find_map(|check| match watchdog.check(frames(check), || ticks(check)) {
            Liveness::Hung(cause) => Some((check, cause)),
            _ => None,
        })
    }

    #[test]
    fn a_frozen_engine_is_found_in_seconds() {
        let (check, cause) = hang(|_| 0, |_| Some(7)).unwrap();
        assert!(check == 5 && cause.contains("no processor time"));
    }

    #[test]
    fn a_busy_one_has_until_the_timeout() {
        for ticks in [Some, |_| None] {
            let (check, cause) = hang(|_| 0, ticks).unwrap();
            assert!(check == 61 && cause.contains("--step-timeout"));
        }
    }

    #[test]
    fn long_steps_and_answered_pings_are_no_hang() {
        assert_eq!(hang(|check| check / 50, Some), None);
        assert_eq!(hang(|check| check / 2, |_| Some(7)), None);
    }
}
