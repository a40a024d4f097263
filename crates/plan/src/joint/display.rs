//! A joint plan as text.

use std::fmt;

use super::{JointPlan, Share, Total};
use crate::{Bytes, Fix, Memory};

const REQUESTS: &str = "(requests)";

impl JointPlan {
    /// Why the models do not fit, and what would make them, in one line.
    pub fn refusal(&self) -> String {
        let gpus = self.devices.iter().enumerate();
        let all = gpus.map(|(index, total)| (total, format!(" on GPU {index}")));
        let worst = all.chain([(&self.host, String::new())]).max_by_key(|it| it.0.shortfall());
        let (total, place) = worst.expect("there is a host");
        let [needed, capacity] = [total.planned_bytes, total.capacity_bytes].map(Bytes);
        let fixes: Vec<_> = self.fixes.iter().map(advice).collect();
        let fixes =
            if fixes.is_empty() { "serve fewer of them".into() } else { fixes.join(", or ") };
        format!("the models do not fit: they need {needed} of {capacity}{place}; {fixes}")
    }
}

fn advice(Fix { summary, flags }: &Fix) -> String {
    if flags.is_empty() { summary.clone() } else { format!("{summary}: {}", flags.join(" ")) }
}

impl fmt::Display for JointPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.models.iter().map(|it| it.name.len()).fold(REQUESTS.len(), usize::max);
        let row = |name: &str, bytes, parts: &str| {
            format!("  {name:width$}{:>10}  {parts}", Bytes(bytes))
        };
        let model = |share: &Share, memory: &Memory| {
            let parts = memory.parts.named().into_iter().filter(|&(_, bytes)| bytes > 0);
            let parts: Vec<_> = parts.map(|(name, it)| format!("{name} {}", Bytes(it))).collect();
            row(&share.name, memory.planned_bytes, &parts.join(", "))
        };

        let mut lines =
            vec![format!("The models {}.", if self.fits { "fit" } else { "do not fit" })];
        for (index, total) in self.devices.iter().enumerate() {
            lines.push(format!("GPU {index}, {total}"));
            lines.extend(self.models.iter().filter_map(|share| {
                let device = share.gpus.iter().position(|&gpu| gpu == index)?;
                Some(model(share, &share.plan.devices[device]))
            }));
        }
        lines.push(self.host.to_string());
        lines.extend(self.models.iter().map(|share| model(share, &share.plan.host)));
        lines.push(row(REQUESTS, self.request_bytes, "connections and bodies, for all models"));
        if self.python_bytes > 0 {
            lines.push(row("(Python)", self.python_bytes, "as measured at the start"));
        }
        for Share { name, plan, .. } in self.models.iter().filter(|_| self.fits) {
            let placement = plan.placement.map_or(String::new(), |it| format!("; {it}"));
            let replicated = plan.placement.is_some_and(|placement| placement.replicas > 1);
            let each = if replicated { " a replica" } else { "" };
            lines.push(format!("{name} ({}{placement}). {}{each}.", plan.precision, plan.limits));
            lines.extend(plan.notes.iter().map(|note| format!("  Note: {note}.")));
        }
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}.")));
        if !self.fixes.is_empty() {
            lines.push("Each of these makes them fit:".into());
        }
        lines.extend(self.fixes.iter().map(|fix| format!("  {}", advice(fix))));
        f.write_str(&lines.join("\n"))
    }
}

impl fmt::Display for Total {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [planned, capacity] = [self.planned_bytes, self.capacity_bytes].map(Bytes);
        write!(f, "{}: {planned} of {capacity}", self.name)?;
        match self.shortfall() {
            0 => Ok(()),
            shortfall => write!(f, ", {} short", Bytes(shortfall)),
        }
    }
}
