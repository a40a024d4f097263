//! A plan as text.

use std::fmt;

use crate::{Bytes, Limits, Memory, Plan};

const BAR_CELLS: usize = 32;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.fits { "fits" } else { "does not fit" };
        writeln!(f, "The model {verdict} ({}).", self.precision)?;
        self.devices.iter().chain([&self.host]).try_for_each(|memory| memory.fmt(f))?;
        if self.fits {
            self.limits.fmt(f)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nNote: {note}."))?;
        if !self.fixes.is_empty() {
            write!(f, "Each of these makes it fit:")?;
        }
        self.fixes
            .iter()
            .try_for_each(|fix| write!(f, "\n  {}: {}", fix.summary, fix.flags.join(" ")))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, capacity_bytes: capacity, planned_bytes: planned, parts } = self;
        write!(f, "{name}: {} of {}", Bytes(*planned), Bytes(*capacity))?;
        match planned.checked_sub(*capacity) {
            Some(shortfall @ 1..) => writeln!(f, ", {} short", Bytes(shortfall))?,
            _ => writeln!(f)?,
        }
        for (name, bytes) in parts.named() {
            let cells = (bytes as f64 / *planned as f64 * BAR_CELLS as f64).ceil() as usize;
            writeln!(f, "  {name:<12}{:>10}  {}", Bytes(bytes), "█".repeat(cells))?;
        }
        Ok(())
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "A request: up to {} tokens of input, {} with its output. In flight: {} tokens.",
            self.max_input_tokens, self.max_total_tokens, self.max_batch_total_tokens
        )
    }
}
