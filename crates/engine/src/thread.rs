//! An engine on a thread of this process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::thread;

use store::Checkpoint;

use crate::{Blueprint, Command, Error, Report, Runner, Tensors};

/// Stops after the current step when it is dropped.
pub struct Engine {
    /// As long as the sender keeps to [`crate::Bounds::jobs`], that bounds this queue too.
    commands: Sender<Command>,
}

impl Engine {
    /// Blocks while the weights load. `listener` is called between steps, so it must not block.
    pub fn start(
        blueprint: &Blueprint,
        checkpoint: &Checkpoint,
        listener: impl FnMut(&[Report]) + Send + 'static,
    ) -> Result<Self, Error> {
        let backend = blueprint.load(&Tensors::open(checkpoint, &blueprint.model.program)?)?;
        let mut runner = Runner::new(backend, blueprint.plan.bounds, listener);
        let (commands, inbox) = mpsc::channel();
        let serve = move || match catch_unwind(AssertUnwindSafe(|| runner.serve(&inbox))) {
            Ok(Ok(())) => {}
            Ok(Err(fault)) => runner.stop(fault.to_string()),
            Err(_) => runner.stop("the engine panicked".into()),
        };
        thread::Builder::new().name("engine".into()).spawn(serve).map_err(Error::Spawn)?;
        Ok(Self { commands })
    }

    /// Never blocks. An engine that has stopped has said so, and ignores commands.
    pub fn send(&self, command: Command) {
        drop(self.commands.send(command));
    }
}
