//! SageMaker's instance types. `docs/estimates.md` gives the source of each column.

use std::sync::LazyLock;

use serde::Serialize;

use crate::bytes::GIB;
use crate::hardware::GPUS;
use crate::table::{Cells, rows};
use crate::{Machine, MemoryBudget, Processor};

/// Where and when the prices hold.
pub const PRICES: &str = "on demand in us-east-1, as second-hand sources had them in 2026";

#[derive(Clone, Debug)]
pub struct Instance {
    pub name: &'static str,
    /// The instance's hardware, as a container on it sees it.
    pub machine: Machine,
    /// `None` for an instance that is not in the table.
    pub processor: Option<&'static Processor>,
    /// Whether SageMaker offers it for batch transform as well as for endpoints.
    pub batch_transform: bool,
    pub price: Option<Price>,
}

#[derive(Clone, Copy, Debug)]
pub struct Price {
    pub usd_per_hour: f64,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// SageMaker's own price, as others have quoted it.
    Quoted,
    /// EC2's price, with the markup that SageMaker has on similar types.
    Derived,
    /// Quoted for a type that has since left the price list.
    Stale,
}

static INSTANCES: LazyLock<Vec<Instance>> = LazyLock::new(|| {
    let mut instances = rows(include_str!("instances.csv"), Instance::read);
    let price = |instance: &Instance| instance.usd_per_hour(1).unwrap_or(f64::INFINITY);
    instances.sort_by(|a, b| price(a).total_cmp(&price(b)));
    instances
});

impl Instance {
    /// Every instance type: the cheapest first, and last those whose price is not known.
    pub fn all() -> &'static [Self] {
        &INSTANCES
    }

    /// Finds an instance type by SageMaker's name, or by EC2's, which lacks the `ml.`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = name.trim().to_lowercase();
        Self::all().iter().find(|it| it.name == name || it.name.strip_prefix("ml.") == Some(&name))
    }

    /// An instance type that the table lacks, of which only the size is known.
    pub fn described(name: &'static str, machine: Machine) -> Self {
        Self { name, machine, processor: None, batch_transform: true, price: None }
    }

    /// The price of `count` of them, to a hundredth of a cent.
    pub fn usd_per_hour(&self, count: usize) -> Option<f64> {
        self.price.map(|price| (price.usd_per_hour * count as f64 * 1e4).round() / 1e4)
    }

    fn read(cells: &mut Cells) -> Option<Self> {
        let name = cells.text()?;
        let threads = cells.parse()?;
        let memory = cells.parse::<usize>()? * GIB;
        let processor = Some(Processor::named(cells.text()?)?);
        let count = cells.parse()?;
        let gpu_name = cells.text()?;
        let gpu = || Some(GPUS.iter().find(|it| it.gpu.name == gpu_name)?.gpu.clone());
        let gpus = (0..count).map(|_| gpu()).collect::<Option<_>>()?;
        // The operating system and SageMaker's agents keep some of the memory.
        let memory = MemoryBudget::installed(memory - GIB.max(memory / 16));
        let batch_transform = cells.parse()?;
        let usd_per_hour = cells.parse();
        let basis = match cells.text()? {
            "quoted" => Basis::Quoted,
            "derived" => Basis::Derived,
            _ => Basis::Stale,
        };
        let price = usd_per_hour.map(|usd_per_hour| Price { usd_per_hour, basis });
        let machine = Machine { memory, threads, gpus };
        Some(Self { name, machine, processor, batch_transform, price })
    }
}
