//! The engine loop: schedule a step, run it on the back end, and report its results.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use ir::{AdapterSource, Backend, Fault, ReadError, Slot, Step};
use sched::{Bounds, Event, Load, Scheduler};

use crate::{Command, Report};

/// The most reports that the listener gets in one call. A step that makes more sends several
/// batches.
pub const OUTBOX_REPORTS: usize = 1024;

/// A back end that can begin a step before the previous one is over, as pipeline parallelism needs.
pub trait Pipeline: Backend {
    /// The most steps that may be in flight.
    fn depth(&self) -> usize {
        1
    }

    fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        self.run(step)
    }

    /// Waits for the oldest step in flight, whose results [`Backend::picked`] then gives.
    fn finish(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Runs a step of the draft model, whose results [`Backend::picked`] then gives.
    fn run_draft(&mut self, _: &Step) -> Result<(), Fault> {
        Err(Fault("no draft model was loaded".into()))
    }

    /// Replaces the adapter in a slot.
    fn adapt(&mut self, _: Slot, _: &dyn AdapterSource) -> Result<(), ReadError> {
        Ok(())
    }
}

pub struct Runner<B, L> {
    backend: B,
    scheduler: Scheduler,
    /// Reusable step buffers: those in flight, oldest first, and then the spare ones.
    steps: VecDeque<Step>,
    /// When each step in flight was scheduled, and the load just after.
    in_flight: VecDeque<(Instant, Load)>,
    outbox: Outbox<L>,
}

struct Outbox<L> {
    reports: Vec<Report>,
    listener: L,
    /// How long reports may be buffered: see [`Command::Coalesce`].
    coalesce: Duration,
    flushed: Instant,
    /// Whether one of the reports must not wait.
    urgent: bool,
}

impl<B: Pipeline, L: FnMut(&[Report])> Runner<B, L> {
    pub fn new(backend: B, bounds: Bounds, listener: L) -> Self {
        let depth = backend.depth();
        Self {
            backend,
            scheduler: Scheduler::new(bounds).overlapping(depth),
            steps: (0..depth).map(|_| Step::with_capacity(&bounds.capacity)).collect(),
            in_flight: VecDeque::with_capacity(depth),
            outbox: Outbox {
                reports: Vec::with_capacity(OUTBOX_REPORTS),
                listener,
                coalesce: Duration::ZERO,
                flushed: Instant::now(),
                urgent: false,
            },
        }
    }

    /// Works until the sender of `commands` is gone, and sleeps while there is nothing to do. A
    /// fault or a panic ends it sooner, with a last report.
    pub fn serve(self, commands: &Receiver<Command>) {
        self.serve_taking(commands, |_| None);
    }

    /// Like [`Self::serve`], but calls `take` before each step, again and again until it returns
    /// `None`. It may start a job on the scheduler, and returns the report for that job.
    pub(crate) fn serve_taking(
        mut self,
        commands: &Receiver<Command>,
        take: impl FnMut(&mut Scheduler) -> Option<Report>,
    ) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.work(commands, take))) {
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

    fn work(
        &mut self,
        commands: &Receiver<Command>,
        mut take: impl FnMut(&mut Scheduler) -> Option<Report>,
    ) -> Result<(), Fault> {
        loop {
            match commands.try_recv() {
                Ok(command) => self.handle(command),
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => {
                    while let Some(report) = take(&mut self.scheduler) {
                        self.outbox.push(report);
                    }
                    // A job that was just taken may need an adapter that was sent just before it.
                    commands.try_iter().for_each(|command| self.handle(command));
                    if !self.step()? {
                        let Ok(command) = commands.recv() else { return Ok(()) };
                        self.handle(command);
                    }
                }
            }
        }
    }

    pub fn handle(&mut self, command: Command) {
        match command {
            Command::Submit(id, job) => {
                if let Err(failure) = self.scheduler.submit(id, job) {
                    self.outbox.push(Report::Job(id, Event::Failed(failure)));
                }
            }
            Command::Mask(id, words) => self.scheduler.mask(id, &words),
            Command::Cancel(id) => {
                self.scheduler.cancel(id);
                // The sender reuses the job's place only once it has heard from us, so report soon.
                self.outbox.urgent = true;
            }
            Command::Adapt(loaded, fitted) => {
                let source = fitted.open().map_err(|error| ReadError(error.to_string()));
                if let Err(error) = source.and_then(|it| self.backend.adapt(loaded.slot, &it)) {
                    self.outbox.push(Report::NotAdapted(loaded, error.0));
                }
                self.outbox.urgent = true;
            }
            Command::Coalesce(time) => self.outbox.coalesce = time,
            Command::Ping => self.outbox.urgent = true,
        }
    }

    /// Begins a step, and then finishes the oldest one unless the pipeline has room for more. It
    /// allocates nothing. Returns false if nothing can run until a command comes.
    pub fn step(&mut self) -> Result<bool, Fault> {
        let Self { backend, scheduler, steps, in_flight, outbox } = self;
        let began = Instant::now();
        let step = &mut steps[in_flight.len()];
        let mut report = |id, event| outbox.push(Report::Job(id, event));
        // The draft model's steps count as part of the one that they are for.
        while scheduler.schedule_draft(step, &mut report) {
            backend.run_draft(step)?;
            scheduler.advance_draft(|index| backend.picked(index));
        }
        scheduler.schedule(step, &mut report);
        if !step.is_empty() {
            // If this step kills the engine, the listener must already know which jobs had started.
            if outbox.urgent {
                outbox.flush();
            }
            backend.begin(step)?;
            in_flight.push_back((began, scheduler.load()));
            if in_flight.len() < steps.len() {
                return Ok(true);
            }
        }
        let oldest = in_flight.pop_front();
        if oldest.is_some() {
            backend.finish()?;
            let mut report = |id, event| outbox.push(Report::Job(id, event));
            scheduler.advance(&steps[0], |index| backend.picked(index), &mut report);
            steps.rotate_left(1);
        }
        let (began, Load { prefill_rows, decode_rows, .. }) =
            oldest.unwrap_or((began, Load::default()));
        let load = Load { prefill_rows, decode_rows, ..scheduler.load() };
        outbox.push(Report::Step { load, took: began.elapsed() });
        if oldest.is_none() || outbox.urgent || outbox.flushed.elapsed() >= outbox.coalesce {
            outbox.flush();
        }
        Ok(oldest.is_some())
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
