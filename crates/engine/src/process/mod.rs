//! An engine in a child process, as its parent sees it.
//!
//! The child is this same program. Its standard input is a socket, which carries frames both ways:
//! first a load request and its result, then commands one way and batches of reports the other.

mod child;
mod frame;
pub mod helper;
mod load_request;
mod watchdog;

use std::io::{self, BufReader, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use store::Checkpoint;

pub use child::serve_parent;
pub use watchdog::CHECK_INTERVAL;

use crate::{Blueprint, Command, Error, Report, os};
use frame::{Reader, Writer};
use load_request::{LoadRequest, LoadResult};
use watchdog::{Liveness, Watchdog};

/// The command that makes this program call [`serve_parent`].
pub const CHILD_COMMAND: &str = "engine";
/// Linux's name for this very program, even once an upgrade has replaced its file.
const OWN_PROGRAM: &str = "/proc/self/exe";

/// All that it takes to start an engine in a child process, any number of times.
#[derive(Clone)]
pub struct Launch {
    request: LoadRequest,
}

impl Launch {
    /// Without a `step_timeout`, a step may take a minute, and one more for each GiB of weights and
    /// cache.
    pub fn new(
        config: &Value,
        blueprint: &Blueprint,
        checkpoint: Checkpoint,
        step_timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        let usual = Duration::from_secs(60 + 60 * (blueprint.plan.layouts[0].bytes as u64 >> 30));
        let mut request =
            LoadRequest::new(config, blueprint, checkpoint, step_timeout.unwrap_or(usual))?;
        request.load_plan.gpu_timeout = step_timeout;
        Ok(Self { request })
    }

    /// Makes each start run a warm-up job, and fail if that does. A broken device is then never
    /// blamed on a request.
    pub fn with_warm_up(mut self) -> Self {
        self.request.warm_up = true;
        self
    }
}

pub struct Process {
    shared: Arc<Shared>,
    watchdog: Watchdog,
}

struct Shared {
    id: u32,
    child: Mutex<Child>,
    /// How many batches of reports have arrived, which shows the watchdog that the engine is alive.
    frames: AtomicU64,
    /// Why the engine stopped, when its exit status would not tell.
    cause: OnceLock<String>,
}

impl Process {
    /// Starts the process, and blocks while its weights load.
    pub fn start(
        launch: &Launch,
        commands: Receiver<Command>,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let request = launch.request.clone();
        let (loaded, result) = mpsc::channel();
        // Linux ties a child's life to the thread that started it, so that thread has to stay.
        let attend = move || match load(request, commands) {
            Ok((shared, reports)) => {
                drop(loaded.send(Ok(Arc::clone(&shared))));
                shared.relay(reports, listener);
            }
            Err(error) => drop(loaded.send(Err(error))),
        };
        thread::Builder::new().name("reports".into()).spawn(attend).map_err(Error::Spawn)?;
        let shared = result.recv().map_err(|error| Error::Spawn(io::Error::other(error)))??;
        launch.request.checkpoints().for_each(Checkpoint::take_checksums);
        Ok(Self { shared, watchdog: Watchdog::working(launch.request.step_timeout) })
    }

    pub fn id(&self) -> u32 {
        self.shared.id
    }

    /// Kills the process if it has hung. Returns whether it should be sent a ping.
    pub fn check(&mut self) -> bool {
        self.shared.check(&mut self.watchdog)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.shared.end();
    }
}

type Reports = Reader<BufReader<UnixStream>>;

/// Starts a child, and waits until it has loaded the model.
fn load(
    request: LoadRequest,
    commands: Receiver<Command>,
) -> Result<(Arc<Shared>, Reports), Error> {
    let (socket, far_end) = UnixStream::pair().map_err(Error::Spawn)?;
    let child = spawn(far_end).map_err(Error::Spawn)?;
    let (frames, cause) = Default::default();
    let shared = Arc::new(Shared { id: child.id(), child: Mutex::new(child), frames, cause });
    let mut reports = Reader::new(BufReader::new(socket));
    let result = forward(reports.source().get_ref(), request, commands)
        .and_then(|()| shared.await_load(&mut reports));
    match result {
        Ok(Ok(())) => Ok((shared, reports)),
        Ok(Err(failure)) => {
            shared.end();
            Err(failure.into())
        }
        Err(_) => Err(Error::Child(format!("the engine stopped while loading: {}", shared.end()))),
    }
}

fn spawn(socket: UnixStream) -> io::Result<Child> {
    let (errors, sink) = io::pipe()?;
    thread::Builder::new().name("errors".into()).spawn(|| log_errors(errors))?;
    own_program(socket)?.arg(CHILD_COMMAND).stdout(Stdio::null()).stderr(sink).spawn()
}

/// Logs what the child prints, such as a panic. On our standard error, it could block.
fn log_errors(errors: io::PipeReader) {
    let lines = io::BufRead::split(BufReader::new(errors), b'\n').map_while(Result::ok);
    for line in lines.filter(|line| !line.is_empty()) {
        tracing::error!("engine: {}", String::from_utf8_lossy(&line));
    }
}

/// This program as a child, with `socket` as its standard input.
fn own_program(socket: UnixStream) -> io::Result<std::process::Command> {
    let program = match Path::new(OWN_PROGRAM).exists() {
        true => PathBuf::from(OWN_PROGRAM),
        false => std::env::current_exe()?,
    };
    let mut command = std::process::Command::new(program);
    command.arg0(std::env::args_os().next().unwrap_or_default()).stdin(OwnedFd::from(socket));
    // Ctrl-C goes to a whole group, and a child is needed until requests have drained.
    command.process_group(0);
    Ok(command)
}

/// Sends the load request and then every command to the child. This has its own thread, since
/// writing to a child that has hung would block.
fn forward(
    socket: &UnixStream,
    request: LoadRequest,
    commands: Receiver<Command>,
) -> io::Result<()> {
    let mut writer = Writer::new(socket.try_clone()?, 0);
    let write = move || {
        writer.write(&request)?;
        drop(request);
        commands.iter().try_for_each(|command| writer.write(&command))
    };
    thread::Builder::new().name("commands".into()).spawn(write).map(drop)
}

impl Shared {
    fn await_load(&self, reports: &mut Reports) -> io::Result<LoadResult> {
        let mut watchdog = Watchdog::loading();
        reports.source().get_ref().set_read_timeout(Some(CHECK_INTERVAL))?;
        while let Err(error) = io::BufRead::fill_buf(reports.source()) {
            let kinds = [ErrorKind::WouldBlock, ErrorKind::TimedOut, ErrorKind::Interrupted];
            if !kinds.contains(&error.kind()) {
                return Err(error);
            }
            self.check(&mut watchdog);
        }
        reports.source().get_ref().set_read_timeout(None)?;
        reports.read()
    }

    fn relay(&self, mut reports: Reports, mut listener: impl FnMut(&[Report])) {
        while let Ok(mut report_batch) = reports.read::<Vec<Report>>() {
            self.frames.fetch_add(1, Relaxed);
            let last = report_batch.pop_if(|report| matches!(report, Report::Stopped(_)));
            listener(&report_batch);
            if let Some(Report::Stopped(cause)) = last {
                self.cause.get_or_init(|| cause);
                break;
            }
        }
        listener(&[Report::Stopped(self.end())]);
    }

    fn check(&self, watchdog: &mut Watchdog) -> bool {
        match watchdog.check(self.frames.load(Relaxed), || os::processor_ticks(self.id)) {
            Liveness::Hung(cause) => {
                self.cause.get_or_init(|| cause);
                drop(self.child().kill());
                false
            }
            liveness => liveness == Liveness::Silent,
        }
    }

    /// Kills and reaps the process, and returns why it ended.
    fn end(&self) -> String {
        let mut child = self.child();
        // A process that is already exiting keeps its own exit status.
        drop(child.kill());
        let status = child.wait();
        let from_status = || status.map_or_else(|error| format!("it is gone ({error})"), describe);
        self.cause.get_or_init(from_status).clone()
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(libc::SIGKILL) => {
            format!("it was killed by {status}, sent by the out-of-memory killer or by hand")
        }
        Some(_) => format!("it was killed by {status}"),
        None => format!("it ended with {status}"),
    }
}
