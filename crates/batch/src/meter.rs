//! Shows how a job goes: a bar on a terminal, log lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::output::Totals;

const LOG_EVERY: Duration = Duration::from_secs(10);
const DRAW_EVERY: Duration = Duration::from_millis(100);

pub struct Meter {
    bar: Option<ProgressBar>,
    records: u64,
    /// The totals of earlier runs, which says nothing of this one's rate.
    before: Totals,
    started: Instant,
    shown: Instant,
}

impl Meter {
    pub fn start(records: u64, before: Totals) -> Self {
        let bar = std::io::stderr().is_terminal().then(|| {
            let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("it is valid");
            let bar = ProgressBar::with_draw_target(Some(records), ProgressDrawTarget::stderr());
            bar.with_style(style).with_finish(ProgressFinish::AndClear)
        });
        Self { bar, records, before, started: Instant::now(), shown: Instant::now() }
    }

    pub fn show(&mut self, totals: Totals) {
        if self.shown.elapsed() < if self.bar.is_some() { DRAW_EVERY } else { LOG_EVERY } {
            return;
        }
        self.shown = Instant::now();
        let Totals { records: done, errors, .. } = totals;
        let rate = self.rate(totals);
        let left = Duration::try_from_secs_f64(self.records.saturating_sub(done) as f64 / rate);
        let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
        let text = format!("{done}/{} records, {errors} in error, {rate:.1}/s{left}", self.records);
        match &self.bar {
            Some(bar) => {
                bar.set_position(done);
                bar.set_message(text);
            }
            None => tracing::info!("{text}"),
        }
    }

    /// Records a second.
    fn rate(&self, totals: Totals) -> f64 {
        (totals.records - self.before.records) as f64 / self.started.elapsed().as_secs_f64()
    }

    pub fn finish(mut self, totals: Totals) {
        self.bar = None;
        let answered = totals.records - self.before.records;
        let took = self.started.elapsed();
        tracing::info!("this run did {answered} records in {took:.1?}, {:.1}/s", self.rate(totals));
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { records, errors, input_tokens, generated_tokens } = *self;
        write!(f, "{records} records, {errors} in error")?;
        // SageMaker does not pass on the headers that count them.
        if input_tokens > 0 {
            write!(f, "; {input_tokens} tokens in, {generated_tokens} generated")?;
        }
        Ok(())
    }
}
