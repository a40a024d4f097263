//! A process that has imported the script and takes no requests. Light workers are forked from it.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::frame::{FromWorker, ToWorker};
use crate::process::Process;

/// It runs none of the script's code, so it answers at once.
const PATIENCE: Duration = Duration::from_secs(10);

/// A cheap handle. Once the process has failed, there is none.
#[derive(Clone)]
pub(crate) struct Template {
    pub process_id: u32,
    process: Arc<Mutex<Option<Process>>>,
}

impl Template {
    pub fn new(process: Process) -> Self {
        Self { process_id: process.life.id, process: Arc::new(Mutex::new(Some(process))) }
    }

    /// A worker that waits for a model, as one that had imported the script itself would.
    pub async fn fork(&self, worker: usize) -> Option<Process> {
        // Linux's abstract addresses need no writable folder. Anybody may connect to one.
        let address = format!("\0plimsoll-{:016x}", RandomState::new().hash_one(worker));
        let listener = UnixListener::bind(&address).ok()?;
        let user = self.process.lock().await.as_ref()?.writer.as_ref().peer_cred().ok()?.uid();
        let order = ToWorker::Fork { address: &address, worker };
        let FromWorker::Forked { process } = self.ask(order).await? else { return None };
        loop {
            // The template connected before it answered.
            let (socket, _) = timeout(PATIENCE, listener.accept()).await.ok()?.ok()?;
            if socket.peer_cred().is_ok_and(|peer| peer.uid() == user) {
                return Some(Process::forked(process, socket, self.clone().reap(process)));
            }
        }
    }

    /// The status of a worker that has been killed. Those of a template that died, died with it.
    async fn reap(self, process: u32) -> ExitStatus {
        match self.ask(ToWorker::Reap { process }).await {
            Some(FromWorker::Reaped { status }) => ExitStatus::from_raw(status),
            _ => ExitStatus::from_raw(libc::SIGKILL),
        }
    }

    pub async fn end(&self) {
        if let Some(process) = self.process.lock().await.take() {
            process.life.end().await;
        }
    }

    async fn ask(&self, order: ToWorker<'_>) -> Option<FromWorker> {
        let mut slot = self.process.lock().await;
        // It is put back only after a whole exchange.
        let mut process = slot.take()?;
        let cause = match timeout(PATIENCE, process.ask(order)).await {
            Ok(Ok(answer)) => {
                *slot = Some(process);
                return Some(answer);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it was silent for {PATIENCE:?}"),
        };
        tracing::warn!("each Python worker will import the handler, since forking failed: {cause}");
        None
    }
}
