//! Which connections are open, and which to close when a new one finds no room.
//!
//! Only a connection with no work in hand is closed. Admitted requests are fewer than the limit
//! on connections, so a crowd of idle or slow clients can never keep a health check out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::lock::lock;

/// How long a connection has to send its request, however crowded the server is.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Connections {
    open: Mutex<HashMap<u64, Arc<Connection>>>,
    next_id: AtomicU64,
}

pub struct Connection {
    /// `None` while it is busy.
    idle: Mutex<Option<Idle>>,
    evicted: Notify,
}

#[derive(Clone, Copy)]
struct Idle {
    since: Instant,
    /// When its latest request began, which may still be uploading. That sends it to the back of
    /// the line for eviction, but does not renew its grace, or chatter could fill the server.
    heard: Instant,
}

impl Idle {
    fn from_now() -> Option<Self> {
        Some(Self { since: Instant::now(), heard: Instant::now() })
    }
}

/// A connection's place among the open connections, given back on drop.
pub struct Entry {
    connections: Arc<Connections>,
    id: u64,
    connection: Arc<Connection>,
}

/// Keeps a connection from being evicted.
pub struct Busy(Arc<Connection>);

impl Connections {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn len(&self) -> usize {
        lock(&self.open).len()
    }

    pub fn admit(self: &Arc<Self>) -> Entry {
        let idle = Mutex::new(Idle::from_now());
        let connection = Arc::new(Connection { idle, evicted: Notify::new() });
        let id = self.next_id.fetch_add(1, Relaxed);
        lock(&self.open).insert(id, Arc::clone(&connection));
        Entry { connections: Arc::clone(self), id, connection }
    }

    /// Closes the connection that has been idle longest, if any has had its grace.
    pub fn evict_one(&self) -> bool {
        let mut open = lock(&self.open);
        let idle = open.iter().filter_map(|(&id, entry)| Some(((*lock(&entry.idle))?, id)));
        let now = Instant::now();
        let overdue = idle.filter(|(idle, _)| now - idle.since >= GRACE);
        let oldest = overdue.min_by_key(|(idle, _)| idle.heard);
        let evicted = oldest.and_then(|(_, id)| open.remove(&id));
        evicted.inspect(|connection| connection.evicted.notify_one()).is_some()
    }
}

impl Entry {
    /// The connection, for a request that has just begun on it.
    pub fn begin_request(&self) -> Arc<Connection> {
        if let Some(idle) = &mut *lock(&self.connection.idle) {
            idle.heard = Instant::now();
        }
        Arc::clone(&self.connection)
    }

    pub async fn evicted(&self) {
        self.connection.evicted.notified().await;
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.connections.open).remove(&self.id);
    }
}

impl Connection {
    pub fn busy(self: &Arc<Self>) -> Busy {
        *lock(&self.idle) = None;
        Busy(Arc::clone(self))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *lock(&self.0.idle) = Idle::from_now();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn the_silent_go_first_then_the_uploading_and_never_the_busy() {
        let connections = Connections::new();
        let [busy, uploading, silent] = [(); 3].map(|()| connections.admit());
        std::thread::sleep(GRACE);
        let _work = busy.begin_request().busy();
        uploading.begin_request();
        for entry in [silent, uploading] {
            assert!(connections.evict_one());
            assert!(entry.evicted().now_or_never().is_some());
        }
        assert!(!connections.evict_one());
    }
}
