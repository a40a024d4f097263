//! A running engine, on a thread or in a child process.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use store::Checkpoint;

use crate::device::LoadPlan;
use crate::process::{Launch, Process};
use crate::rehearsal::DummyBackend;
use crate::{Blueprint, Bounds, Command, Draft, Error, Report, Runner, Tensors, replicas};

/// A handle to a running engine. Dropping it stops a thread after its current step, and a process
/// at once.
pub struct Engine {
    /// The channel is unbounded, but the sender has at most [`crate::Bounds::jobs`] jobs in the
    /// engine, which bounds it.
    commands: Sender<Command>,
    process: Option<Process>,
}

impl Engine {
    /// Starts an engine on a thread, and blocks while the weights load. `listener` is called
    /// between steps, so it must not block.
    pub fn start(
        blueprint: &Blueprint,
        checkpoint: &Checkpoint,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let program = &blueprint.model.program;
        let bounds = blueprint.plan.bounds;
        let tensors = Tensors::open(checkpoint, &blueprint.model)?;
        let open = |draft: &Draft| Tensors::open(&draft.repository.checkpoint()?, &draft.model);
        let draft_tensors = blueprint.draft.as_deref().map(open).transpose()?;
        let draft = blueprint.draft.as_ref().zip(draft_tensors.as_ref());
        let draft = draft.map(|(draft, tensors)| (&draft.model.program, tensors as _));
        let mut backends = LoadPlan::new(blueprint).load_all((program, &tensors), draft)?;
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

    /// Starts an engine with a real scheduler but no weights, for `plimsoll check`. Its output is
    /// meaningless.
    pub fn rehearse(
        bounds: Bounds,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let runner = Runner::new(DummyBackend::new(&bounds.capacity), bounds, listener);
        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("engine".into());
        thread.spawn(move || runner.serve(&inbox)).map_err(Error::Spawn)?;
        Ok(Self { commands, process: None })
    }

    /// Starts an engine in a child process. However the process ends, [`Report::Stopped`] gives the
    /// cause, and comes only once its memory is free for the next engine.
    pub fn spawn(
        launch: &Launch,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let (commands, outbox) = mpsc::channel();
        Ok(Self { commands, process: Some(Process::start(launch, outbox, listener)?) })
    }

    /// Sends a command without blocking. An engine that has stopped has reported that already, and
    /// ignores commands.
    pub fn send(&self, command: Command) {
        drop(self.commands.send(command));
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Kills the engine's process if it has hung. Call this every [`crate::CHECK_INTERVAL`] while
    /// it has jobs.
    pub fn check(&mut self) {
        if self.process.as_mut().is_some_and(Process::check) {
            self.send(Command::Ping);
        }
    }
}
