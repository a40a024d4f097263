//! Which connections are open, and which to close when a new one finds no room.
//!
//! Only a connection with no work in hand is closed. Admitted requests are fewer than the limit
//! on connections, so a crowd of idle or slow clients can never keep a health check out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::lock;

/// How long a connection has to send its request, however crowded the server is.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Census {
    open: Mutex<HashMap<u64, Arc<Connection>>>,
    next_id: AtomicU64,
}

pub struct Connection {
    /// `None` while it is busy.
    idle_since: Mutex<Option<Instant>>,
    evicted: Notify,
}

/// A connection's place in the census, given back on drop.
pub struct Entry {
    census: Arc<Census>,
    id: u64,
    connection: Arc<Connection>,
}

/// Keeps a connection from being evicted.
pub struct Busy(Arc<Connection>);

impl Census {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn len(&self) -> usize {
        lock(&self.open).len()
    }

    pub fn admit(self: &Arc<Self>) -> Entry {
        let idle_since = Mutex::new(Some(Instant::now()));
        let connection = Arc::new(Connection { idle_since, evicted: Notify::new() });
        let id = self.next_id.fetch_add(1, Relaxed);
        lock(&self.open).insert(id, Arc::clone(&connection));
        Entry { census: Arc::clone(self), id, connection }
    }

    /// Closes the connection that has been idle longest, if any has had its grace.
    pub fn evict_one(&self) -> bool {
        let mut open = lock(&self.open);
        let idle = open.iter().filter_map(|(&id, entry)| Some(((*lock(&entry.idle_since))?, id)));
        let oldest = idle.min().filter(|(since, _)| since.elapsed() >= GRACE);
        let evicted = oldest.and_then(|(_, id)| open.remove(&id));
        evicted.inspect(|connection| connection.evicted.notify_one()).is_some()
    }
}

impl Entry {
    pub fn connection(&self) -> Arc<Connection> {
        Arc::clone(&self.connection)
    }

    pub async fn evicted(&self) {
        self.connection.evicted.notified().await;
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.census.open).remove(&self.id);
    }
}

impl Connection {
    pub fn busy(self: &Arc<Self>) -> Busy {
        *lock(&self.idle_since) = None;
        Busy(Arc::clone(self))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *lock(&self.0.idle_since) = Some(Instant::now());
    }
}
