//! A plan as text.

use std::fmt;

use crate::{Bytes, Limits, Memory, Plan};

const BAR_CELLS: usize = 48;
/// The character that draws each part of the bar, in the order of [`crate::Parts::named`].
const SHADES: [char; 7] = ['█', '▓', '▒', '=', '+', '#', '░'];

impl Plan {
    /// Why the model does not fit, and the flags that would make it fit, in one line.
    pub fn refusal(&self) -> String {
        let gpus = self.devices.iter().map(|memory| (memory, format!(" on the {}", memory.name)));
        let all = gpus.chain([(&self.host, String::new())]);
        let worst = all.max_by_key(|(memory, _)| memory.shortfall());
        let (memory, place) = worst.expect("there is a host");
        let [needed, capacity] = [memory.planned_bytes, memory.capacity_bytes].map(Bytes);
        format!("the model does not fit: it needs {needed} of {capacity}{place}{}", self.cures())
    }

    /// The flags of its fixes, as the end of a sentence.
    pub fn cures(&self) -> String {
        let fixes: Vec<_> = self.fixes.iter().map(|fix| fix.flags.join(" ")).collect();
        let start = if fixes.is_empty() { "" } else { "; it fits with " };
        format!("{start}{}", fixes.join(", or "))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.fits { "fits" } else { "does not fit" };
        let placement = self.placement.map_or(String::new(), |it| format!("; {it}"));
        writeln!(f, "The model {verdict} ({}{placement}).", self.precision)?;
        let mut first = 0;
        for alike in self.devices.chunk_by(Memory::eq) {
            match alike.len() {
                1 => write!(f, "GPU {first}, {}", alike[0])?,
                count => write!(f, "GPUs {first} to {}, each {}", first + count - 1, alike[0])?,
            }
            first += alike.len();
        }
        self.host.fmt(f)?;
        let mut lines = Vec::new();
        if self.fits {
            let replicated = self.placement.is_some_and(|placement| placement.replicas > 1);
            lines.push(format!("{}{}.", self.limits, if replicated { " a replica" } else { "" }));
            lines.extend(self.estimated_tokens_per_second.map(|speed| {
                format!("Estimate: one request decodes at most {speed:.0} tokens a second.")
            }));
            lines.extend(self.estimated_prompt_tokens_per_second.map(|speed| {
                format!("Estimate: its prompt is read at about {speed:.0} tokens a second.")
            }));
        }
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}.")));
        if !self.fixes.is_empty() {
            lines.push("Each of these makes it fit:".into());
        }
        let fixes = self.fixes.iter();
        lines.extend(fixes.map(|fix| format!("  {}: {}", fix.summary, fix.flags.join(" "))));
        f.write_str(&lines.join("\n"))
    }
}

/// A bar of the parts, with `│` where the memory ends, and its key.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, capacity_bytes: capacity, planned_bytes: planned, parts } = self;
        write!(f, "{name}: {} of {}", Bytes(*planned), Bytes(*capacity))?;
        match self.shortfall() {
            0 => writeln!(f)?,
            shortfall => writeln!(f, ", {} short", Bytes(shortfall))?,
        }
        let whole = *capacity.max(planned) as f64;
        let cells = |bytes: usize| (bytes as f64 / whole * BAR_CELLS as f64).round() as usize;
        let parts = || parts.named().into_iter().zip(SHADES).filter(|&((_, bytes), _)| bytes > 0);
        let mut bar = Vec::new();
        let mut filled = 0usize;
        for ((_, bytes), shade) in parts() {
            filled = filled.saturating_add(bytes);
            bar.resize(cells(filled), shade);
        }
        bar.resize(BAR_CELLS, '·');
        bar.insert(cells(*capacity).min(BAR_CELLS - usize::from(!self.fits())), '│');
        writeln!(f, "  {}", String::from_iter(bar))?;
        parts().try_for_each(|((name, bytes), shade)| {
            writeln!(f, "  {shade} {name:<12}{:>10}", Bytes(bytes))
        })
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "A request: up to {} tokens of input", self.max_input_tokens)?;
        if self.max_output_tokens > 0 {
            write!(f, ", {} with its output", self.max_total_tokens)?;
        }
        write!(f, ". In flight: {} tokens", self.max_batch_total_tokens)
    }
}
