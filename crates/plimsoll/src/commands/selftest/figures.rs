//! What a full-size model was found to do, as text and as JSON.

use std::fmt;

use cuda::{Ceilings, Timing};
use engine::Bytes;
use plan::Memory;
use serde_json::{Value, json};

use super::decoding::Decoding;

/// Rises when a key of the JSON goes or changes its meaning.
const VERSION: u32 = 1;

/// Requests that all arrive at once.
pub struct Run {
    /// The input and the output of each, in tokens.
    pub lengths: Vec<[usize; 2]>,
    pub seconds: f64,
    /// Tokens a second: of the inputs, and of what follows each request's first token.
    pub reading: f64,
    pub decoding: f64,
}

pub struct Figures {
    pub prompt: Run,
    pub alone: Run,
    pub together: Run,
    pub on_gpus: Option<OnGpus>,
}

pub struct OnGpus {
    pub mixed: Run,
    /// What is used of each GPU, and its plan.
    pub memory: Vec<(usize, Memory)>,
    pub ceilings: Ceilings,
    /// The speed of one request, as a share of what the time to read its weights allows.
    pub bandwidth_share: f64,
    /// The bytes that each GPU receives from its peers, for each token of a long prompt.
    pub exchanged: usize,
    pub decoding: Vec<Decoding>,
    pub kernels: Vec<Timing>,
}

impl OnGpus {
    /// A step's speed, as a share of what the time to read its weights and its cache allows.
    fn share(&self, step: &Decoding) -> f64 {
        step.bytes as f64 / self.ceilings.bytes / step.seconds
    }
}

impl Run {
    /// Output tokens a second, with the time of the inputs included.
    fn throughput(&self) -> f64 {
        self.lengths.iter().map(|[_, output]| output).sum::<usize>() as f64 / self.seconds
    }

    fn json(&self) -> Value {
        json!({"lengths": self.lengths, "reading": self.reading, "decoding": self.decoding,
            "throughput": self.throughput()})
    }
}

impl Figures {
    pub fn json(&self) -> Value {
        let on_gpus = self.on_gpus.as_ref().map(|it| {
            let memory = it.memory.iter().map(|(used, planned)| {
                json!({"used_bytes": used, "planned_bytes": planned.planned_bytes})
            });
            let kernels = it.kernels.iter().map(|timing| {
                json!({"kernel": timing.kernel, "rows": timing.rows, "widths": timing.widths,
                    "seconds": timing.seconds, "share": timing.share(it.ceilings)})
            });
            let decoding = it.decoding.iter().map(|step| {
                json!({"rows": step.rows, "context": step.context, "seconds": step.seconds,
                    "share": it.share(step)})
            });
            json!({"mixed": it.mixed.json(), "memory": memory.collect::<Value>(),
                "ceilings": {"bytes": it.ceilings.bytes, "operations": it.ceilings.operations},
                "exchanged_bytes": it.exchanged, "decoding": decoding.collect::<Value>(),
                "bandwidth_share": it.bandwidth_share, "kernels": kernels.collect::<Value>()})
        });
        json!({"version": VERSION, "prompt": self.prompt.json(), "alone": self.alone.json(),
            "together": self.together.json(), "on_gpus": on_gpus})
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt, alone, together, on_gpus } = self;
        let length = prompt.lengths[0][0];
        let count = together.lengths.len();
        writeln!(f, "A prompt of {length} tokens: {:.0} tokens a second", prompt.reading)?;
        writeln!(f, "Decoding one request: {:.1} tokens a second", alone.decoding)?;
        writeln!(f, "Decoding {count} requests: {:.1} tokens a second", together.decoding)?;
        on_gpus.iter().try_for_each(|on_gpus| on_gpus.fmt(f))
    }
}

impl fmt::Display for OnGpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.mixed.lengths.len();
        let throughput = self.mixed.throughput();
        writeln!(f, "A mixed batch of {count}: {throughput:.1} output tokens a second")?;
        let bytes = self.ceilings.bytes / 1e9;
        let operations = self.ceilings.operations / 1e12;
        writeln!(
            f,
            "Measured ceilings: {bytes:.0} GB/s, and {operations:.1} TFLOP/s with mma.sync"
        )?;
        if self.exchanged > 0 {
            writeln!(f, "Each GPU receives {} bytes for each token of a prompt", self.exchanged)?;
        }
        let share = 100.0 * self.bandwidth_share;
        writeln!(f, "One request decodes at {share:.0}% of the bandwidth's limit\n")?;
        if !self.decoding.is_empty() {
            writeln!(f, "Sampled rows  Context        µs  Tokens/s  Of bandwidth")?;
            for step @ Decoding { rows, context, seconds, .. } in &self.decoding {
                let time = seconds * 1e6;
                let rate = *rows as f64 / seconds;
                let share = 100.0 * self.share(step);
                writeln!(f, "{rows:12}{context:9}{time:10.0}{rate:10.0}{share:13.0}%")?;
            }
            writeln!(f)?;
        }
        writeln!(
            f,
            "Kernel            Rows      In     Out        µs    GB/s TFLOP/s  Of ceiling"
        )?;
        for timing @ Timing { kernel, rows, widths: [input, output], seconds, .. } in &self.kernels
        {
            writeln!(
                f,
                "{kernel:16}{rows:6}{input:8}{output:8}{:10.1}{:8.0}{:8.1}{:11.0}%",
                seconds * 1e6,
                timing.bytes as f64 / seconds / 1e9,
                timing.operations as f64 / seconds / 1e12,
                100.0 * timing.share(self.ceilings)
            )?;
        }
        writeln!(f)?;
        self.memory.iter().enumerate().try_for_each(|(index, (used, memory))| {
            let [used, planned] = [*used, memory.planned_bytes].map(|bytes| bytes >> 20);
            let capacity = Bytes(memory.capacity_bytes);
            writeln!(f, "GPU {index}: {used} MiB used, {planned} MiB planned, of {capacity}")
        })
    }
}
