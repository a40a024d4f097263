//! The batch loop: keeps the model or server busy, from a bounded window of records.

use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::answer::{Answer, Fault};
use crate::error::{Error, Result};
use crate::input::{Entry, Input, Record, Request};
use crate::meter::Meter;
use crate::output::{HELD_BYTES, Output, Totals, UNSAVED_BYTES};
use crate::target::Target;

/// The most records that are put in order of length at once.
const WINDOW_RECORDS: usize = 1024;
/// The most that records may weigh in the window, and again while they run.
const WINDOW_BYTES: usize = 4 << 20;
/// The memory that a job takes besides the model's. A record is held as its fields, its request
/// and its answer; lines that are held or unsaved may pass their limits once over.
pub const WORKING_BYTES: usize = 2 * 3 * WINDOW_BYTES + 2 * (HELD_BYTES + UNSAVED_BYTES);
/// How long progress may go unsaved and unshown for want of an answer.
const TICK: Duration = Duration::from_millis(200);

type Answered = std::result::Result<Answer, Fault>;

/// Follows a job as it runs.
pub trait Observer {
    fn progress(&mut self, _done: u64, _records: u64) {}

    /// `outcome` is the answer as JSON, or why there is none. Records end in any order.
    fn ended(
        &mut self,
        _: &Record,
        _outcome: std::result::Result<&str, &str>,
    ) -> std::io::Result<()> {
        Ok(())
    }
}

impl Observer for () {}

/// Answers the records that `output` lacks. The target's work runs on `runtime`'s own threads,
/// so it goes on while this one reads and writes.
pub fn run(
    input: &Input,
    mut output: Output,
    target: Target,
    runtime: &Runtime,
    observer: &mut dyn Observer,
) -> Result<Totals> {
    pin(&target, &mut output)?;
    let mean_bytes = input.survey.prompt_bytes as f64 / input.survey.records as f64;
    let meter = Meter::start(output.share(), output.totals(), mean_bytes);
    let mut records = input.records(output.lacking()).fuse();
    let mut pool = Pool::new(target, runtime, meter, observer)?;
    let stopped = loop {
        output.advance()?;
        pool.meter.show(output.totals());
        pool.observer.progress(output.totals().records, output.share());
        if output.is_complete() {
            break None;
        }
        if let Err(error) = pool.step(&mut records, &mut output) {
            break Some(error);
        }
    };
    pool.meter.finish(output.totals());
    let Some(cause) = stopped else { return output.finish() };
    if matches!(cause, Error::OtherModel(_)) {
        // A retry may be of any one model, so the next need not wait for this one's.
        output.restart_retry()?;
    }
    output.advance()?;
    output.save()?;
    let done = output.done();
    let share = output.share();
    Err(Error::Failed(format!(
        "stopped at {done} of {share} records, to go on when run again: {cause}"
    )))
}

/// Has the progress say which model a server has, as soon as that is known.
fn pin(target: &Target, output: &mut Output) -> Result<()> {
    let Target::Remote(remote) = target else { return Ok(()) };
    remote.details(output.details()).map_or(Ok(()), |details| output.pin(details))
}

struct Pool<'a> {
    target: Target,
    runtime: &'a Runtime,
    /// The window's records that have not started. They are taken from the end.
    waiting: Vec<(Record, Request)>,
    running: JoinSet<(Record, Answered)>,
    running_bytes: usize,
    signals: [Signal; 2],
    meter: Meter,
    observer: &'a mut dyn Observer,
}

impl<'a> Pool<'a> {
    fn new(
        target: Target,
        runtime: &'a Runtime,
        meter: Meter,
        observer: &'a mut dyn Observer,
    ) -> Result<Self> {
        let _context = runtime.enter();
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let (waiting, running, running_bytes) = Default::default();
        Ok(Self { target, runtime, waiting, running, running_bytes, signals, meter, observer })
    }

    /// Starts what there is room for, and waits a moment for a record to end.
    fn step(
        &mut self,
        records: &mut impl Iterator<Item = Result<Entry>>,
        output: &mut Output,
    ) -> Result<()> {
        let may_read = !output.is_crowded() || self.running.is_empty();
        if self.waiting.is_empty() && may_read {
            self.refill(records, output)?;
        } else if output.is_crowded() {
            // Only the earliest records can release the lines that are held.
            self.waiting.sort_by_key(|(record, _)| std::cmp::Reverse(record.index));
        }
        while self.running.len() < self.target.width()
            && self.running_bytes < WINDOW_BYTES
            && let Some((record, request)) = self.waiting.pop()
        {
            self.running_bytes += record.weight;
            let target = self.target.clone();
            let answering = async move { (record, target.answer(request).await) };
            self.running.spawn_on(answering, self.runtime.handle());
        }

        let [terminate, interrupt] = &mut self.signals;
        let mut ended = self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = terminate.recv() => Err(Error::Failed("it was told to end".into())),
                _ = interrupt.recv() => Err(Error::Failed("it was interrupted".into())),
                ended = self.running.join_next() => Ok(ended),
                () = tokio::time::sleep(TICK) => Ok(None),
            }
        })?;
        while let Some(task) = ended {
            let (record, outcome) = task.map_err(|cause| Error::Failed(cause.to_string()))?;
            self.running_bytes -= record.weight;
            if output.details().is_none() {
                pin(&self.target, output)?;
            }
            self.report(record, outcome, output)?;
            ended = self.running.try_join_next();
        }
        Ok(())
    }

    /// Reads the next window. Its longest records go first, so that none is left to end alone.
    fn refill(
        &mut self,
        records: &mut impl Iterator<Item = Result<Entry>>,
        output: &mut Output,
    ) -> Result<()> {
        let mut count = 0;
        let mut bytes = 0;
        while count < WINDOW_RECORDS
            && bytes < WINDOW_BYTES
            && let Some((record, request)) = records.next().transpose()?
        {
            (count, bytes) = (count + 1, bytes + record.weight);
            match request {
                Ok(request) => self.waiting.push((record, request)),
                Err(problem) => self.report(record, Err(Fault::Record(problem)), output)?,
            }
        }
        if count == 0 && self.running.is_empty() {
            return Err(Error::Failed("the input has fewer records than it had at first".into()));
        }
        self.waiting
            .sort_by_key(|(record, _)| (record.prompt_bytes, std::cmp::Reverse(record.index)));
        Ok(())
    }

    fn report(
        &mut self,
        mut record: Record,
        answered: Answered,
        output: &mut Output,
    ) -> Result<()> {
        let outcome = match &answered {
            Ok(answer) => output.refusal(answer).map_or(Ok(answer), Err),
            Err(Fault::Record(problem)) => Err(problem.as_str()),
            Err(Fault::Job(error)) => return Err(error.clone()),
        };
        record.notices.extend(outcome.iter().flat_map(|answer| answer.notices.clone()));
        if record.is_openai_generation
            && outcome.is_ok_and(|it| wire::openai::batch::is_cut(&it.json))
        {
            record.notices.push(tasks::UNFINISHED.into());
        }
        self.meter.count(record.prompt_bytes);
        self.observer.ended(&record, outcome.map(|answer| answer.json.as_str()))?;
        output.put(&record, outcome);
        Ok(())
    }
}
