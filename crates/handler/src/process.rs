//! One Python process, whose standard input is a socket and whose output goes to our log.

#![allow(unsafe_code)]

use std::io::{self, BufRead, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, watch};

use crate::StartError;
use crate::frame::{self, FromWorker, ToWorker};

macro_rules! sources {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../python/plimsoll_worker/", $name, ".py")))),*]
    };
}

const SOURCES: &[(&str, &str)] = sources!(
    "adapter" "boot" "context" "engine" "errors" "fallback" "forking" "formats" "main" "media"
    "probe" "requirements" "sagemaker" "script" "seq2seq" "tensors" "toolkit" "turns" "versions"
    "wire"
);
/// Reads those and the order from one line. Nothing is imported from the working folder.
const FIRST_WORDS: &str = "import sys; sys.path[:] = filter(None, sys.path); import json; \
    sys.version_info >= (3, 9) or sys.exit('Python 3.9 or later is needed'); \
    start = json.loads(sys.stdin.buffer.readline()); exec(start[0]['boot']); boot(*start)";
/// A longer line is logged in pieces.
const LINE_BYTES: u64 = 8 << 10;
/// How long a process that has closed its socket gets to show its own exit status, and how long
/// its last lines get to reach the log.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Dropping it kills the process.
pub struct Process {
    pub life: Life,
    pub reader: BufReader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
}

pub struct Life {
    pub id: u32,
    /// Set once the process is gone and its output logged.
    status: watch::Receiver<Option<ExitStatus>>,
    /// Only for a forked process, which is not our child: its status is fetched once it is killed.
    killed: Option<Arc<Notify>>,
}

impl Process {
    pub async fn start(
        python: &Path,
        variables: &[(&str, String)],
        order: Value,
    ) -> io::Result<Self> {
        let (socket, far_end) = std::os::unix::net::UnixStream::pair()?;
        let (output, sink) = io::pipe()?;
        let mut command = Command::new(python);
        // Unbuffered, and writing no bytecode into the model's folder.
        command.args(["-u", "-B", "-c", FIRST_WORDS]).envs(variables.iter().cloned());
        command.stdin(OwnedFd::from(far_end)).stdout(sink.try_clone()?).stderr(sink);
        // Ctrl-C goes to a whole group, and the worker is needed until requests have drained.
        command.process_group(0);
        let life = spawn(command, output)?;
        socket.set_nonblocking(true)?;
        let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
        let sources: Map<_, _> =
            SOURCES.iter().map(|&(name, source)| (name.into(), source.into())).collect();
        // If it has ended already, reading will say why.
        let _ = writer.write_all(format!("{}\n", json!([sources, order])).as_bytes()).await;
        Ok(Self { life, reader: BufReader::new(reader), writer })
    }

    /// One that a template has forked. `reap` gives its status, and frees its id for another.
    pub fn forked(
        id: u32,
        socket: UnixStream,
        reap: impl Future<Output = ExitStatus> + Send + 'static,
    ) -> Self {
        let (ended, status) = watch::channel(None);
        let killed = Arc::new(Notify::new());
        let life = Life { id, status, killed: Some(Arc::clone(&killed)) };
        tokio::spawn(async move {
            killed.notified().await;
            ended.send_replace(Some(reap.await));
        });
        let (reader, writer) = socket.into_split();
        Self { life, reader: BufReader::new(reader), writer }
    }

    /// Orders a step of starting.
    pub async fn ask(&mut self, order: ToWorker<'_>) -> Result<FromWorker, StartError> {
        // If it has ended, reading will say why.
        let _ = order.alone().write(&mut self.writer).await;
        self.outcome().await
    }

    /// The outcome of a step of starting.
    pub async fn outcome(&mut self) -> Result<FromWorker, StartError> {
        match self.life.read(&mut self.reader).await {
            Some((FromWorker::Failed { cause, out_of_memory }, _)) => {
                self.life.end().await;
                Err(if out_of_memory { StartError::OutOfMemory } else { StartError::Failed }(cause))
            }
            Some((message, _)) => Ok(message),
            None => {
                let cause = format!("Python stopped: {}", self.life.cause().await);
                let was_killed = self.life.end().await.signal() == Some(libc::SIGKILL);
                Err(if was_killed { StartError::OutOfMemory } else { StartError::Failed }(cause))
            }
        }
    }
}

impl Life {
    /// `None` if no more will come. A child of the worker may keep the socket open after its death.
    pub async fn read(
        &self,
        reader: &mut BufReader<OwnedReadHalf>,
    ) -> Option<(FromWorker, Vec<u8>)> {
        tokio::select! {
            biased;
            frame = frame::read(reader) => frame.ok(),
            _ = self.ended() => None,
        }
    }

    /// Why it has fallen silent. It is gone when this returns.
    pub async fn cause(&self) -> String {
        if self.killed.is_some() {
            // One that has ended keeps its own status.
            self.kill();
        }
        let Ok(status) = tokio::time::timeout(2 * LAST_WORDS, self.ended()).await else {
            self.end().await;
            return "it stopped speaking to the server".into();
        };
        match status.signal() {
            Some(libc::SIGKILL) => {
                format!("it was killed by {status}, sent by the out-of-memory killer or by hand")
            }
            Some(_) => format!("it was killed by {status}"),
            None => format!("it ended with {status}"),
        }
    }

    pub async fn end(&self) -> ExitStatus {
        self.kill();
        self.ended().await
    }

    async fn ended(&self) -> ExitStatus {
        let mut status = self.status.clone();
        let status = status.wait_for(Option::is_some).await.map(|status| *status);
        status.ok().flatten().unwrap_or_default()
    }

    fn kill(&self) {
        if self.status.borrow().is_none() {
            kill_group(self.id);
            self.killed.iter().for_each(|killed| killed.notify_one());
        }
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(mut command: Command, output: PipeReader) -> io::Result<Life> {
    // SAFETY: between fork and exec this makes one system call, which takes only numbers.
    #[cfg(target_os = "linux")]
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        })
    };
    let (logging, logged) = mpsc::channel::<()>();
    thread::Builder::new().name("python-log".into()).spawn(move || {
        relay(output);
        drop(logging);
    })?;
    let ((started, start), (ended, status)) = (mpsc::channel(), watch::channel(None));
    // Linux ties a child's life to the thread that started it, so that thread has to stay.
    thread::Builder::new().name("python".into()).spawn(move || {
        let spawned = command.spawn();
        drop(command);
        let mut child = match spawned {
            Ok(child) => child,
            Err(error) => return drop(started.send(Err(error))),
        };
        drop(started.send(Ok(child.id())));
        let status = child.wait().unwrap_or_default();
        kill_group(child.id());
        let _ = logged.recv_timeout(LAST_WORDS);
        ended.send_replace(Some(status));
    })?;
    Ok(Life { id: start.recv().map_err(io::Error::other)??, status, killed: None })
}

/// With whatever the handler has started.
fn kill_group(leader: u32) {
    // SAFETY: it takes only numbers.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

fn relay(output: PipeReader) {
    let (mut output, mut line) = (io::BufReader::new(output), Vec::new());
    while output.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
        let text = String::from_utf8_lossy(&line);
        // Of a progress bar, only the last state.
        let shown = text.trim_end().rsplit('\r').next().unwrap_or_default();
        if !shown.is_empty() {
            tracing::info!(target: "python", "python: {shown}");
        }
        line.clear();
    }
}
