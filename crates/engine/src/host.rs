//! What this process may use of the machine.

use std::path::Path;

use cpu::Isa;
use sysinfo::System;

use crate::Error;
use crate::cgroup::Cgroups;

pub const MAX_THREADS: usize = 1024;

/// The bytes that this process may use: the container's limit, or else the machine's free memory.
pub fn memory() -> Result<usize, Error> {
    let mut system = System::new().map_err(|cause| Error::UnknownMemory(cause.to_string()))?;
    system.refresh_memory();
    let limit = Cgroups::under(Path::new("/")).memory();
    let limit = limit.filter(|&limit| limit < system.total_memory() as usize);
    Ok(limit.unwrap_or_else(|| system.available_memory() as usize))
}

/// The bytes that no process holds now, of the container's limit and of the machine.
pub fn free_memory() -> usize {
    let Ok(mut system) = System::new() else { return 0 };
    system.refresh_memory();
    let held = system.cgroup_limits().map_or(0, |group| group.rss as usize);
    let limit = Cgroups::under(Path::new("/")).memory().unwrap_or(usize::MAX);
    limit.saturating_sub(held).min(system.available_memory() as usize)
}

pub fn threads(wanted: Option<usize>) -> Result<usize, Error> {
    match wanted {
        Some(threads @ 1..=MAX_THREADS) => Ok(threads),
        Some(threads) => Err(Error::Threads(threads)),
        None => Ok(processors().min(MAX_THREADS)),
    }
}

/// Those of the affinity mask, within the container's quota.
fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn isa(wanted: Option<&str>) -> Result<Isa, Error> {
    let Some(wanted) = wanted else { return Ok(Isa::best()) };
    let available = Isa::available();
    available.iter().copied().find(|isa| isa.to_string() == wanted).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(Isa::to_string).collect();
        Error::Kernels { given: wanted.to_owned(), available: names.join(", ") }
    })
}
