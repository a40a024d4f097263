//! SageMaker's instance types. `docs/plan.md` gives the source of each column.

use std::str::FromStr;
use std::sync::LazyLock;

use crate::bytes::GIB;
use crate::{Gpu, Machine, MemoryBudget};

#[derive(Clone, Debug)]
pub struct Instance {
    pub name: &'static str,
    /// The instance's hardware, as a container on it sees it.
    pub machine: Machine,
    /// Whether SageMaker offers it for batch transform as well as for endpoints.
    pub batch_transform: bool,
    /// The on-demand price in us-east-1. It is only indicative.
    pub usd_per_hour: Option<f64>,
    /// The price has probably fallen since it was noted.
    pub price_is_stale: bool,
}

static INSTANCES: LazyLock<Vec<Instance>> = LazyLock::new(|| {
    let rows = include_str!("instances.csv").lines().skip(1);
    let mut instances: Vec<_> =
        rows.map(|row| Instance::read(row).expect("the table is well formed")).collect();
    let price = |instance: &Instance| instance.usd_per_hour.unwrap_or(f64::INFINITY);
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

    fn read(row: &'static str) -> Option<Self> {
        let mut cells = row.split(',');
        let mut next = || cells.next();
        let name = next()?;
        let threads = parse(next())?;
        let memory = parse::<usize>(next())? * GIB;
        let count = parse(next())?;
        let gpu_name = next()?;
        let size = next();
        let bandwidth = next();
        let capability = next();
        let gpu = || {
            Some(Gpu {
                name: gpu_name.to_owned(),
                memory: MemoryBudget::installed((parse::<f64>(size)? * GIB as f64) as usize),
                capability: parse(capability)?,
                bandwidth: Some(parse::<f64>(bandwidth)? * 1e9),
            })
        };
        let gpus = (0..count).map(|_| gpu()).collect::<Option<_>>()?;
        // The operating system and SageMaker's agents keep some of the memory.
        let memory = MemoryBudget::installed(memory - GIB.max(memory / 16));
        Some(Self {
            name,
            machine: Machine { memory, threads, gpus },
            batch_transform: parse(next())?,
            usd_per_hour: parse(next()),
            price_is_stale: parse(next())?,
        })
    }
}

fn parse<T: FromStr>(cell: Option<&str>) -> Option<T> {
    cell?.parse().ok()
}
