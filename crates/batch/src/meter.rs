//! Shows how a job goes: a bar on a terminal, log lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::output::Totals;

const LOG_EVERY: Duration = Duration::from_secs(10);
const DRAW_EVERY: Duration = Duration::from_millis(100);
/// In a full batch, generating a token takes about as long as reading this many.
const GENERATING: f64 = 2.0;

pub struct Meter {
    bar: Option<ProgressBar>,
    records: u64,
    /// The totals of earlier runs, which says nothing of this one's rate.
    before: Totals,
    /// The length of the prompts that this run has to answer, and of those that it has.
    bytes: f64,
    done_bytes: f64,
    started: Instant,
    shown: Instant,
}

impl Meter {
    pub fn start(records: u64, before: Totals, mean_bytes: f64) -> Self {
        let bar = std::io::stderr().is_terminal().then(|| {
            let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("it is valid");
            let bar = ProgressBar::with_draw_target(Some(records), ProgressDrawTarget::stderr());
            bar.with_style(style).with_finish(ProgressFinish::AndClear)
        });
        let bytes = mean_bytes * records.saturating_sub(before.records) as f64;
        Self {
            bar,
            records,
            before,
            bytes,
            done_bytes: 0.0,
            started: Instant::now(),
            shown: Instant::now(),
        }
    }

    pub fn count(&mut self, prompt_bytes: usize) {
        self.done_bytes += prompt_bytes as f64;
    }

    /// The work that is left, over what this run has done. The longest records go first, so their
    /// count alone would overstate it.
    fn left_over_done(&self, totals: Totals) -> f64 {
        let prompts = (self.bytes - self.done_bytes).max(0.0) / self.done_bytes;
        let answers = self.records.saturating_sub(totals.records) as f64
            / (totals.records - self.before.records) as f64;
        let read = (totals.input_tokens - self.before.input_tokens) as f64;
        let generated =
            GENERATING * (totals.generated_tokens - self.before.generated_tokens) as f64;
        if read == 0.0 {
            prompts
        } else {
            (prompts * read + answers * generated) / (read + generated)
        }
    }

    pub fn show(&mut self, totals: Totals) {
        if self.shown.elapsed() < if self.bar.is_some() { DRAW_EVERY } else { LOG_EVERY } {
            return;
        }
        self.shown = Instant::now();
        let Totals { records: done, errors, .. } = totals;
        let rate = self.rate(totals);
        let left = Duration::try_from_secs_f64(
            self.started.elapsed().as_secs_f64() * self.left_over_done(totals),
        );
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

    pub fn finish(&mut self, totals: Totals) {
        self.bar = None;
        let answered = totals.records - self.before.records;
        let took = self.started.elapsed();
        tracing::info!("this run did {answered} records in {took:.1?}, {:.1}/s", self.rate(totals));
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { records, errors, noticed, input_tokens, generated_tokens } = *self;
        write!(f, "{records} records, {errors} in error")?;
        // SageMaker does not pass on the headers that count them.
        if input_tokens > 0 {
            write!(f, "; {input_tokens} tokens in, {generated_tokens} generated")?;
        }
        if noticed > 0 {
            write!(f, "; {noticed} with notices")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_goes_by_tokens_and_not_by_records() {
        // Ten prompts of 900 bytes are done, and ninety of 25 are left.
        let mut meter = Meter::start(100, Totals::default(), 112.5);
        meter.count(9000);
        let read = Totals { records: 10, input_tokens: 2000, ..Totals::default() };
        assert_eq!(meter.left_over_done(read), 0.25);
        assert_eq!(
            meter.left_over_done(Totals { generated_tokens: 1000, ..read }),
            (0.25 + 9.0) / 2.0
        );
    }
}
