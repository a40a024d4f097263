//! Instance types as a chart of cost against capacity, on logarithmic scales.

use serde::Serialize;
use serde_json::{Value, json};

use super::template::{fill, grouped};

/// The plot's left and right, and its bottom and top, in the units of the template's `viewBox`.
const ACROSS: [f64; 2] = [70.0, 880.0];
const UP: [f64; 2] = [400.0, 20.0];
/// The room that a point's name takes.
const NAME: [f64; 2] = [115.0, 15.0];

/// One instance of a type.
#[derive(Serialize)]
pub struct CostPoint {
    pub name: &'static str,
    pub hardware: String,
    pub has_gpus: bool,
    pub usd_per_hour: f64,
    /// As `plimsoll plan --json` has it.
    pub price_basis: Value,
    pub capacity: f64,
    pub is_chosen: bool,
}

/// Whole powers of ten, laid between two coordinates.
struct Scale {
    powers: [f64; 2],
    ends: [f64; 2],
}

impl Scale {
    fn around(values: impl Iterator<Item = f64> + Clone, ends: [f64; 2]) -> Self {
        let least = values.clone().reduce(f64::min).unwrap_or(1.0).log10().floor();
        let most = values.reduce(f64::max).unwrap_or(1.0).log10().ceil();
        Self { powers: [least, most.max(least + 1.0)], ends }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value.log10() - self.powers[0]) / (self.powers[1] - self.powers[0]);
        (self.ends[0] + share * (self.ends[1] - self.ends[0])).round()
    }

    fn ticks(&self) -> Value {
        let tick = |power: i32| {
            let value = 10f64.powi(power);
            let label = if power < 0 {
                format!("{value:.*}", -power as usize)
            } else {
                grouped(value as usize)
            };
            json!({"at": self.place(value), "label": label})
        };
        (self.powers[0] as i32..=self.powers[1] as i32).map(tick).collect()
    }
}

/// A page with no script. `text` has its `model`, `title`, `table` and `notes`, and the name of its
/// `capacity`. `points` are cheapest first.
pub fn cost_picture(mut text: Value, points: &[CostPoint]) -> String {
    let across = Scale::around(points.iter().map(|it| it.capacity), ACROSS);
    let up = Scale::around(points.iter().map(|it| it.usd_per_hour), UP);
    let place = |point: &CostPoint| [across.place(point.capacity), up.place(point.usd_per_hour)];
    let mut frontier: Vec<&CostPoint> = Vec::new();
    for point in points {
        if frontier.last().is_none_or(|cheaper| point.capacity > cheaper.capacity) {
            frontier.push(point);
        }
    }

    let mut named: Vec<&CostPoint> = Vec::new();
    for point in points.iter().filter(|it| it.is_chosen).chain(frontier.iter().copied()) {
        let is_apart = |other: &&CostPoint| {
            (0..2).any(|axis| (place(point)[axis] - place(other)[axis]).abs() > NAME[axis])
        };
        if named.iter().all(is_apart) {
            named.push(point);
        }
    }
    let drawn = |point: &CostPoint| json!({"at": place(point), "facts": point});
    text["points"] = points.iter().map(drawn).collect();
    text["frontier"] = frontier.into_iter().map(drawn).collect();
    text["named"] = named.into_iter().map(drawn).collect();
    text["across"] = across.ticks();
    text["up"] = up.ticks();
    fill(include_str!("costs.html"), text)
}
