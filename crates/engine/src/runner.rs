//! Joins a scheduler to a back end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use ir::{Backend, Fault, Step};
use sched::{Bounds, Event, Scheduler};

use crate::{Command, Report};

/// Reports that are handed over at once. A step may make more, in several lots.
pub const OUTBOX_REPORTS: usize = 1024;

pub struct Runner<B, L> {
    backend: B,
    scheduler: Scheduler,
    step: Step,
    outbox: Outbox<L>,
}

struct Outbox<L> {
    reports: Vec<Report>,
    listener: L,
    /// As in [`Command::Gather`].
    gather: Duration,
    flushed: Instant,
    /// Whether one of the reports must not wait.
    urgent: bool,
}

impl<B: Backend, L: FnMut(&[Report])> Runner<B, L> {
    pub fn new(backend: B, bounds: Bounds, listener: L) -> Self {
        Self {
            backend,
            scheduler: Scheduler::new(bounds),
            step: Step::with_capacity(&bounds.capacity),
            outbox: Outbox {
                reports: Vec::with_capacity(OUTBOX_REPORTS),
                listener,
                gather: Duration::ZERO,
                flushed: Instant::now(),
                urgent: false,
            },
        }
    }

    /// Works until the sender of `commands` is gone, and sleeps while there is nothing to do. A
    /// fault or a panic ends it sooner, with a last report.
    pub fn serve(mut self, commands: &Receiver<Command>) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.work(commands))) {
            Ok(Ok(())) => return,
            Ok(Err(fault)) => format!("its device failed: {fault}"),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str);
                let message = message.or(panic.downcast_ref::<&str>().copied());
                format!("it panicked: {}", message.unwrap_or("no reason was given"))
            }
        };
        self.outbox.push(Report::Stopped(cause));
        self.outbox.flush();
    }

    fn work(&mut self, commands: &Receiver<Command>) -> Result<(), Fault> {
        loop {
            match commands.try_recv() {
                Ok(command) => self.obey(command),
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) if self.step()? => {}
                Err(TryRecvError::Empty) => {
                    let Ok(command) = commands.recv() else { return Ok(()) };
                    self.obey(command);
                }
            }
        }
    }

    pub fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(id, job) => {
                if let Err(failure) = self.scheduler.submit(id, job) {
                    self.outbox.push(Report::Job(id, Event::Failed(failure)));
                }
            }
            Command::Mask(id, words) => self.scheduler.mask(id, &words),
            Command::Cancel(id) => {
                self.scheduler.cancel(id);
                // The sender gives the job's place to another once it has heard from us.
                self.outbox.urgent = true;
            }
            Command::Gather(time) => self.outbox.gather = time,
            Command::Ping => self.outbox.urgent = true,
        }
    }

    /// Runs one step, allocating nothing. False if nothing can run until a command comes.
    pub fn step(&mut self) -> Result<bool, Fault> {
        let Self { backend, scheduler, step, outbox } = self;
        let began = Instant::now();
        scheduler.schedule(step, &mut |id, event| outbox.push(Report::Job(id, event)));
        if !step.is_empty() {
            // If this step is the engine's last, the listener must know who was in it.
            if outbox.urgent {
                outbox.flush();
            }
            backend.run(step)?;
            let mut report = |id, event| outbox.push(Report::Job(id, event));
            scheduler.advance(step, |index| backend.picked(index), &mut report);
        }
        outbox.push(Report::Step { load: scheduler.load(), took: began.elapsed() });
        if step.is_empty() || outbox.urgent || outbox.flushed.elapsed() >= outbox.gather {
            outbox.flush();
        }
        Ok(!step.is_empty())
    }
}

impl<L: FnMut(&[Report])> Outbox<L> {
    fn push(&mut self, report: Report) {
        if self.reports.len() == OUTBOX_REPORTS {
            self.flush();
        }
        if let Report::Job(_, event) = &report {
            self.urgent |= *event == Event::Started || event.is_final();
        }
        self.reports.push(report);
    }

    fn flush(&mut self) {
        if !self.reports.is_empty() {
            (self.listener)(&self.reports);
            self.reports.clear();
            (self.flushed, self.urgent) = (Instant::now(), false);
        }
    }
}
