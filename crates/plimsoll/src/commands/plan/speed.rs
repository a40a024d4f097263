//! What an estimate needs to know of the hardware and of the model's decoding.

use std::fs;

use anyhow::Result;
use plan::{Instance, Machine, Processor, Rates};

use super::{Planner, bandwidth};

impl Planner {
    /// The rates of `machine`, which is part of an instance or else this one, if they are known.
    pub(super) fn rates(&self, instance: Option<&Instance>, machine: &Machine) -> Option<Rates> {
        if let Some(gpu) = machine.gpus.first() {
            return Rates::of_gpu(gpu);
        }
        if let Some(instance) = instance {
            let processor = instance.processor?;
            let cores = instance.machine.threads / processor.threads_per_core;
            return Some(processor.rates(cores.min(machine.threads)));
        }
        let says = |path, word| fs::read_to_string(path).is_ok_and(|it| it.contains(word));
        let kernels = self.model_settings.options.cpu_kernels.as_deref();
        let processor = Processor::with_kernels(kernels, says("/proc/cpuinfo", "AuthenticAMD"))?;
        let threads_per_core = if says("/sys/devices/system/cpu/smt/active", "1") { 2 } else { 1 };
        // The settings may describe more than there is.
        let real = engine::Options::default().machine().ok()?;
        let bandwidth =
            bandwidth::of_this_machine(real.threads.min(machine.threads), real.memory.bytes);
        Some(
            processor
                .rates(machine.threads.min(real.threads / threads_per_core))
                .with_bandwidth(bandwidth),
        )
    }

    /// The beams of a request that does not say: from `--parameters`, or else from the model's files.
    pub(super) fn beams(&self) -> Result<usize> {
        let defaults = self.repository.json("generation_config.json")?;
        let defaults = defaults.as_ref().unwrap_or(self.repository.config());
        let beams = self
            .model_settings
            .python
            .parameters
            .get("num_beams")
            .unwrap_or(&defaults["num_beams"]);
        Ok(beams.as_u64().map_or(1, |beams| beams.clamp(1, sched::MAX_BEAMS as u64) as usize))
    }
}
