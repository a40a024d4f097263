//! Ctrl-C and SIGTERM, as a request to stop at the next pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Result};

const GLANCE: Duration = Duration::from_millis(20);

/// Whether a signal has arrived. An API call is never cut short, since nobody would then know what
/// it had created.
pub struct Interrupts(Arc<AtomicBool>);

impl Interrupts {
    /// From now on, neither signal ends the process.
    pub fn catch() -> Result<Self> {
        Self::listen().map_err(|cause| Error(format!("cannot listen for signals: {cause}")))
    }

    fn listen() -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let this = Self(Arc::default());
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let mut signals = runtime.block_on(async { signal(kind) })?;
            let flag = this.0.clone();
            runtime.spawn(async move {
                while signals.recv().await.is_some() {
                    flag.store(true, Ordering::Relaxed);
                }
            });
        }
        let listen = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("signals".into()).spawn(listen)?;
        Ok(this)
    }

    pub fn flag(&self) -> &AtomicBool {
        &self.0
    }

    pub fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error("interrupted".into())) } else { Ok(()) }
    }

    /// Whether a signal has arrived since the last call. This clears it, so only another signal
    /// interrupts what follows.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.check()?;
            std::thread::sleep(GLANCE);
        }
        self.check()
    }
}
