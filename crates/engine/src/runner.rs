//! Joins a scheduler to a back end.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use ir::{Backend, Fault, Step};
use sched::{Bounds, Event, Scheduler};

use crate::{Command, Report};

/// Reports that are handed over at once. A step may make more, in several lots.
const OUTBOX_REPORTS: usize = 1024;

pub struct Runner<B, L> {
    backend: B,
    scheduler: Scheduler,
    step: Step,
    outbox: Outbox<L>,
}

struct Outbox<L> {
    reports: Vec<Report>,
    listener: L,
}

impl<B: Backend, L: FnMut(&[Report])> Runner<B, L> {
    pub fn new(backend: B, bounds: Bounds, listener: L) -> Self {
        Self {
            backend,
            scheduler: Scheduler::new(bounds),
            step: Step::with_capacity(&bounds.capacity),
            outbox: Outbox { reports: Vec::with_capacity(OUTBOX_REPORTS), listener },
        }
    }

    /// Works until the sender of `commands` is gone, and sleeps while there is nothing to do.
    pub fn serve(&mut self, commands: &Receiver<Command>) -> Result<(), Fault> {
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
            Command::Cancel(id) => self.scheduler.cancel(id),
        }
    }

    /// Runs one step, allocating nothing. False if nothing can run until a command comes.
    pub fn step(&mut self) -> Result<bool, Fault> {
        let Self { backend, scheduler, step, outbox } = self;
        let began = Instant::now();
        scheduler.schedule(step, &mut |id, event| outbox.push(Report::Job(id, event)));
        if !step.is_empty() {
            outbox.flush();
            backend.run(step)?;
            let mut report = |id, event| outbox.push(Report::Job(id, event));
            scheduler.advance(step, |index| backend.picked(index), &mut report);
        }
        outbox.push(Report::Step { load: scheduler.load(), took: began.elapsed() });
        outbox.flush();
        Ok(!step.is_empty())
    }

    /// Makes the last report.
    pub fn stop(mut self, reason: String) {
        self.outbox.push(Report::Stopped(reason));
        self.outbox.flush();
    }
}

impl<L: FnMut(&[Report])> Outbox<L> {
    fn push(&mut self, report: Report) {
        if self.reports.len() == OUTBOX_REPORTS {
            self.flush();
        }
        self.reports.push(report);
    }

    fn flush(&mut self) {
        if !self.reports.is_empty() {
            (self.listener)(&self.reports);
            self.reports.clear();
        }
    }
}
