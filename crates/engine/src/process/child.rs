//! The main function of the engine's process.

use std::cell::Cell;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::{process, thread};

use sched::JobId;

use super::frame::{Reader, Writer};
use super::load_request::{LoadFailure, LoadRequest, LoadResult};
use crate::runner::OUTBOX_REPORTS;
use crate::{Command, Error, Report, Runner, os, replicas};

/// The write buffer's size, which holds a full outbox of reports. Encoding at most doubles a
/// report's size.
const REPORT_BUFFER_BYTES: usize = 2 * OUTBOX_REPORTS * size_of::<Report>();

/// Loads the model that the parent process names, and handles its commands until either process
/// ends.
pub fn serve_parent() -> Result<(), Error> {
    os::become_engine();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(Error::Spawn)?);
    socket.local_addr().map_err(|_| Error::NoParent)?;
    let mut reader = Reader::new(BufReader::new(socket.try_clone().map_err(Error::Spawn)?));
    let request: LoadRequest = reader.read().map_err(|_| Error::NoParent)?;

    let (sender, commands) = mpsc::channel();
    let listen = move || {
        while reader.read().is_ok_and(|command| sender.send(command).is_ok()) {}
        // The parent is gone, and the main thread may be loading or in a long step.
        process::exit(0);
    };
    thread::Builder::new().name("commands".into()).spawn(listen).map_err(Error::Spawn)?;

    // A write fails only if the parent is gone, which the other thread is about to notice.
    let bounds = request.load_plan.bounds;
    let wants_warm_up = request.warm_up;
    let is_ready = &Cell::new(false);
    let step_timeout = request.step_timeout;
    let loaded = request.load();
    os::release_free_memory();
    let loaded = match loaded {
        // Several replicas are always GPUs, which run a warm-up step as they load.
        Ok(backends) if backends.len() > 1 => {
            let mut writer = Writer::new(&socket, REPORT_BUFFER_BYTES);
            drop(writer.write(&LoadResult::Ok(())));
            let listener = |report_batch: &[Report]| drop(writer.write(report_batch));
            replicas::serve(backends, bounds, step_timeout, listener, &commands);
            return Ok(());
        }
        loaded => loaded.map(|mut backends| backends.remove(0)),
    };
    let runner = loaded.map_err(LoadFailure::from).and_then(|backend| {
        let mut runner = os::touching(|| {
            let mut writer = Writer::new(&socket, REPORT_BUFFER_BYTES);
            Runner::new(backend, bounds, move |report_batch: &[Report]| {
                if is_ready.get() {
                    drop(writer.write(report_batch));
                }
            })
        });
        if wants_warm_up {
            runner.handle(Command::Submit(JobId(u64::MAX), Box::new(bounds.shortest_job())));
            let failed = |fault| Error::Child(format!("the device failed: {fault}"));
            while runner.step().map_err(failed)? {}
        }
        Ok(runner)
    });
    let result: LoadResult = runner.as_ref().map(drop).map_err(LoadFailure::clone);
    is_ready.set(Writer::new(&socket, 0).write(&result).is_ok());
    if let Ok(runner) = runner {
        runner.serve(&commands);
    }
    Ok(())
}
