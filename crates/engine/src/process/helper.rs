//! Helpers: child processes for work whose memory and time cannot be bounded in advance.
//!
//! The kernel enforces both caps, so they hold whatever a library does. A helper that passes one
//! dies, the call that it was answering fails, and the next call starts another. So a helper keeps
//! only what its caller can send again.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, process, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::{Reader, Writer};
use crate::os;

/// What a helper holds beyond its cap. About 4 MiB of it is its own, and the rest is pages of the
/// program, which it shares with its parent but which a sum of resident sizes counts again.
pub const CODE_BYTES: usize = if cfg!(debug_assertions) { 24 << 20 } else { 12 << 20 };
const COMMAND: &str = "helper";
/// Compilers recurse. What they use of this counts towards the cap.
const STACK_BYTES: usize = 64 << 20;
/// A helper that is this much later than its processor time allows has been stopped, or starves.
const GRACE: Duration = Duration::from_secs(60);

/// Whether this program's `main` has called [`host`].
static IS_HOSTED: AtomicBool = AtomicBool::new(false);

/// One kind of work, and what it keeps between requests.
pub trait Work: 'static {
    const NAME: &str;
    type Request: Serialize + DeserializeOwned;
    type Reply: Serialize + DeserializeOwned;

    /// `file` is the one given to [`Helper::reading`], or else the null device.
    fn new(file: File) -> Self;

    fn answer(&mut self, request: Self::Request) -> Self::Reply;
}

/// Why a call has no reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    Memory,
    Time,
    /// The helper could not start, or ended for the given reason.
    Lost(String),
}

/// The caller's side of a helper. The process starts at the first call, and ends when this is
/// dropped or the thread that made that call ends.
pub struct Helper<W> {
    cap: usize,
    file: Option<File>,
    running: Option<Running>,
    _work: std::marker::PhantomData<fn(W)>,
}

struct Running {
    socket: BufReader<UnixStream>,
    child: Option<Child>,
}

impl<W: Work> Helper<W> {
    /// A helper whose heap and stack may take `cap` bytes together.
    pub fn new(cap: usize) -> Self {
        Self { cap, file: None, running: None, _work: std::marker::PhantomData }
    }

    pub fn reading(self, file: File) -> Self {
        Self { file: Some(file), ..self }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Blocks. `time` is processor time, so a busy machine fails no more work than an idle one.
    pub fn call(&mut self, request: &W::Request, time: Duration) -> Result<W::Reply, Failure> {
        let mut running =
            self.running.take().map_or_else(|| self.start(), Ok).map_err(|cause| {
                Failure::Lost(format!("a helper process could not start: {cause}"))
            })?;
        let reply = running.exchange(request, time).map_err(|error| running.end(&error))?;
        self.running = Some(running);
        Ok(reply)
    }

    fn start(&self) -> io::Result<Running> {
        let (socket, far_end) = UnixStream::pair()?;
        let null = || File::open("/dev/null");
        let file = self.file.as_ref().map_or_else(null, File::try_clone)?;
        let child = if IS_HOSTED.load(Relaxed) {
            let mut command = super::own_program(far_end)?;
            command.args([COMMAND, W::NAME, &self.cap.to_string()]);
            // A library's last words may quote the request.
            Some(command.stdout(file).stderr(Stdio::null()).spawn()?)
        } else {
            let thread = thread::Builder::new().stack_size(STACK_BYTES);
            thread.spawn(move || serve::<W>(&far_end, file, drop))?;
            None
        };
        Ok(Running { socket: BufReader::new(socket), child })
    }
}

impl Running {
    fn exchange<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        time: Duration,
    ) -> io::Result<T> {
        let socket = self.socket.get_ref();
        socket.set_write_timeout(Some(GRACE))?;
        socket.set_read_timeout(Some(time.saturating_add(GRACE)))?;
        Writer::new(socket, 0).write(&(time, request))?;
        Reader::new(&mut self.socket).read()
    }

    fn end(&mut self, error: &io::Error) -> Failure {
        // A process that is already exiting keeps its own exit status.
        let status = self.child.take().map(|mut child| child.kill().and_then(|()| child.wait()));
        match status.and_then(Result::ok).map(|status| (status.signal(), status)) {
            _ if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                Failure::Time
            }
            // The first is how a failed allocation ends, and the second a stack that cannot grow.
            Some((Some(libc::SIGABRT | libc::SIGSEGV), _)) => Failure::Memory,
            Some((Some(libc::SIGPROF), _)) => Failure::Time,
            Some((_, status)) => Failure::Lost(format!("the helper process ended with {status}")),
            None => Failure::Lost(format!("the helper process ended: {error}")),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end(&ErrorKind::Interrupted.into());
    }
}

/// Call this first in `main`, for each kind of work. If the process was started as a helper of that
/// kind, it does the work and exits. In a program that never calls it, such as a test, helpers are
/// threads and have no caps.
pub fn host<W: Work>() {
    IS_HOSTED.store(true, Relaxed);
    let mut arguments = env::args_os().skip(1);
    let mut next_is = |word| arguments.next().is_some_and(|argument| argument == word);
    if !(next_is(COMMAND) && next_is(W::NAME)) {
        return;
    }
    let run = || {
        let cap = arguments.next().and_then(|cap| cap.to_str()?.parse().ok());
        os::become_helper(cap.ok_or(ErrorKind::InvalidInput)?, STACK_BYTES)?;
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        let file = io::stdout().as_fd().try_clone_to_owned()?.into();
        serve::<W>(&socket, file, os::limit_processor_time)
    };
    match { run }() {
        // Reading a request past the cap gives an error, where any other allocation aborts.
        Err(error) if error.kind() == ErrorKind::OutOfMemory => process::abort(),
        outcome => process::exit(i32::from(outcome.is_err())),
    }
}

/// Answers until the caller hangs up.
fn serve<W: Work>(socket: &UnixStream, file: File, limit_time: fn(Duration)) -> io::Result<()> {
    let mut work = W::new(file);
    let mut requests = BufReader::new(socket);
    loop {
        let (time, request) = Reader::new(&mut requests).read()?;
        limit_time(time);
        let reply = work.answer(request);
        limit_time(Duration::ZERO);
        Writer::new(socket, 0).write(&reply)?;
    }
}
