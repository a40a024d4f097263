//! A bounded first-come, first-served queue for the right to run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wire::{ApiError, Kind};

pub struct Queue {
    running: usize,
    waiting: usize,
    /// One for each request that runs or waits.
    places: Arc<Semaphore>,
    turns: Arc<Semaphore>,
    /// A moving average of how long a turn lasts.
    turn_micros: AtomicU64,
}

/// A turn to run, given back on drop.
pub struct Slot {
    queue: Arc<Queue>,
    since: Instant,
    _permits: [OwnedSemaphorePermit; 2],
}

#[derive(Debug)]
pub struct Full {
    pub retry_after: Duration,
}

impl From<Full> for ApiError {
    fn from(Full { retry_after }: Full) -> Self {
        Self::new(Kind::Overloaded { retry_after }, "Model is overloaded: the queue is full")
            .fix("Retry later, or raise --max-concurrent-requests or --max-queued-requests.")
    }
}

impl Queue {
    pub fn new(running: usize, waiting: usize) -> Arc<Self> {
        let permits = |count| Arc::new(Semaphore::new(count));
        let (places, turns) = (permits(running + waiting), permits(running));
        Arc::new(Self { running, waiting, places, turns, turn_micros: AtomicU64::new(0) })
    }

    /// Requests that have a place and no turn yet.
    pub fn length(&self) -> usize {
        self.waiting.saturating_sub(self.places.available_permits())
    }

    /// Waits for a turn. Refuses at once if there is no place, or if at the present pace the
    /// turn would come only after `patience`.
    pub async fn enter(self: &Arc<Self>, patience: Duration) -> Result<Slot, Full> {
        let place = Arc::clone(&self.places).try_acquire_owned().ok();
        let turn = Duration::from_micros(self.turn_micros.load(Relaxed));
        let pace = turn.div_f64(self.running as f64);
        let expected_wait = pace.mul_f64(self.length() as f64);
        let Some(place) = place.filter(|_| expected_wait <= patience) else {
            return Err(Full { retry_after: expected_wait.max(pace) });
        };
        let turn = Arc::clone(&self.turns).acquire_owned().await.expect("it is never closed");
        Ok(Slot { queue: Arc::clone(self), since: Instant::now(), _permits: [place, turn] })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let lasted = self.since.elapsed().as_micros() as u64;
        let average = &self.queue.turn_micros;
        average.store((average.load(Relaxed) * 15 + lasted) / 16, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn turns_go_in_order_and_the_excess_is_refused() {
        let queue = Queue::new(1, 2);
        let first = queue.enter(LONG).now_or_never().unwrap().unwrap();
        let (mut second, mut third) = (pin!(queue.enter(LONG)), pin!(queue.enter(LONG)));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(third.as_mut().now_or_never().is_none());
        assert_eq!(queue.length(), 2);
        assert!(queue.enter(LONG).now_or_never().unwrap().is_err());
        drop(first);
        assert!(third.as_mut().now_or_never().is_none());
        drop(second.now_or_never().unwrap().unwrap());
        assert!(third.now_or_never().unwrap().is_ok());
    }

    #[test]
    fn a_wait_that_would_outlast_the_deadline_is_refused() {
        let queue = Queue::new(1, 10);
        queue.turn_micros.store(5_000_000, Relaxed);
        let _running = queue.enter(Duration::ZERO).now_or_never().unwrap().unwrap();
        let full = queue.enter(Duration::from_secs(4)).now_or_never().unwrap().err().unwrap();
        assert_eq!(full.retry_after, Duration::from_secs(5));
        assert!(queue.enter(Duration::from_secs(6)).now_or_never().is_none());
        assert_eq!(queue.length(), 0, "a request that leaves gives up its place");
    }
}
