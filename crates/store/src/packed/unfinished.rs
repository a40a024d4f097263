//! Folders that are being filled, which are removed if the process is told to end meanwhile.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libc::{SIG_DFL, SIGHUP, SIGINT, SIGTERM, c_int, sighandler_t};

const GLANCE: Duration = Duration::from_millis(20);

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
/// The signal that has arrived, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Keeps the folders from being removed. Hold it to add a name to one, or to rename it.
pub fn keep() -> MutexGuard<'static, Vec<PathBuf>> {
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the copies that other threads are still unpacking. Call it only as the process ends,
/// because those threads then wait for ever.
pub fn remove_unfinished() {
    let folders = keep();
    folders.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
    std::mem::forget(folders);
}

/// Runs `fill`. A signal that would end the process at once first removes the folder. A command
/// that catches signals itself ends through [`remove_unfinished`].
pub fn while_filling<T>(folder: &Path, fill: impl FnOnce() -> T) -> T {
    keep().push(folder.into());
    let fatal = [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| handler(signal) == SIG_DFL);
    let fatal: Vec<_> = fatal.collect();
    fatal.iter().for_each(|&signal| set_noted(signal, true));
    // `fill` may be waiting for the network, so another thread looks out.
    let filled = std::thread::scope(|scope| {
        let (_filling, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(GLANCE) == Err(RecvTimeoutError::Timeout) {
                end_if_signalled();
            }
        });
        fill()
    });
    fatal.iter().for_each(|&signal| set_noted(signal, false));
    end_if_signalled();
    keep().retain(|other| other != folder);
    filled
}

#[allow(unsafe_code)]
fn end_if_signalled() {
    let signal = SIGNAL.load(Relaxed);
    if signal != 0 {
        set_noted(signal, false);
        remove_unfinished();
        // SAFETY: `raise` takes no pointer.
        unsafe { libc::raise(signal) };
        // A container's first process outlives a signal that it does not catch.
        std::process::exit(128 + signal);
    }
}

#[allow(unsafe_code)]
fn handler(signal: c_int) -> sighandler_t {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// Sets whether a signal is noted in [`SIGNAL`], or ends the process.
#[allow(unsafe_code)]
fn set_noted(signal: c_int, is_noted: bool) {
    extern "C" fn note(signal: c_int) {
        SIGNAL.store(signal, Relaxed);
    }
    let handler = if is_noted { note as *const () as sighandler_t } else { SIG_DFL };
    // SAFETY: `note` only stores to an atomic, which a signal's handler may do.
    unsafe { libc::signal(signal, handler) };
}
