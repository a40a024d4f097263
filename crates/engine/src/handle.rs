//! A running engine, on a thread or in a child process.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use store::Checkpoint;

use crate::device::Recipe;
use crate::process::{Launch, Process};
use crate::rehearsal::Placeholder;
use crate::{Blueprint, Bounds, Command, Error, Report, Runner, Tensors, replicas};

/// Dropping it stops a thread after its current step, and a process at once.
pub struct Engine {
    /// As long as the sender keeps to [`crate::Bounds::jobs`], that bounds this queue too.
    commands: Sender<Command>,
    process: Option<Process>,
}

impl Engine {
    /// Starts one on a thread, and blocks while the weights load. `listener` is called between
    /// steps, so it must not block.
    pub fn start(
        blueprint: &Blueprint,
        checkpoint: &Checkpoint,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let (program, bounds) = (&blueprint.model.program, blueprint.plan.bounds);
        let tensors = Tensors::open(checkpoint, program)?;
        let mut backends = Recipe::new(blueprint).load_all(program, &tensors)?;
        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("engine".into());
        let started = if backends.len() > 1 {
            thread.spawn(move || replicas::serve(backends, bounds, Duration::MAX, listener, &inbox))
        } else {
            let runner = Runner::new(backends.remove(0), bounds, listener);
            thread.spawn(move || runner.serve(&inbox))
        };
        started.map_err(Error::Spawn)?;
        Ok(Self { commands, process: None })
    }

    /// Starts one that schedules as ever, but has no weights, and whose answers mean nothing.
    pub fn rehearse(
        bounds: Bounds,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let runner = Runner::new(Placeholder::new(&bounds.capacity), bounds, listener);
        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("engine".into());
        thread.spawn(move || runner.serve(&inbox)).map_err(Error::Spawn)?;
        Ok(Self { commands, process: None })
    }

    /// Starts one in a child process. However that ends, [`Report::Stopped`] gives the cause, and
    /// comes only when its memory is free for the next one.
    pub fn spawn(
        launch: &Launch,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let (commands, outbox) = mpsc::channel();
        Ok(Self { commands, process: Some(Process::start(launch, outbox, listener)?) })
    }

    /// Never blocks. An engine that has stopped has said so, and ignores commands.
    pub fn send(&self, command: Command) {
        drop(self.commands.send(command));
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Kills a process that has hung. Call this every [`crate::CHECK_INTERVAL`] while it has jobs.
    pub fn check(&mut self) {
        if self.process.as_mut().is_some_and(Process::check) {
            self.send(Command::Ping);
        }
    }
}
