//! Which GPUs the settings choose, and how much of each.

use plan::Gpu;

use crate::settings::{Device, Given, Settings, Usage};

/// The most that one machine has.
const MOST_GPUS: usize = 16;

#[derive(Clone)]
pub struct GpuChoice {
    device: Device,
    pub sizes: Option<Vec<usize>>,
    /// The flags or variables that gave those two.
    origins: [String; 2],
}

impl GpuChoice {
    pub fn new(settings: &Settings, given: &Given) -> Self {
        let origins = ["device", "gpu_memory"].map(|field| given.origin(field));
        Self { device: settings.device.clone(), sizes: settings.gpu_memory.clone(), origins }
    }

    /// Chooses among the GPUs that `owner` has.
    pub fn among(&self, present: &[Gpu], owner: &str) -> Result<Vec<Gpu>, Usage> {
        let ([device, memory], count) = (&self.origins, present.len());
        let mut gpus = match &self.device {
            Device::Cpu => Vec::new(),
            Device::Cuda(_) if count == 0 => {
                return Err(Usage(format!("{device} asks for CUDA, but {owner} has no GPU")));
            }
            Device::Cuda(Some(numbers)) => {
                let numbered = |&number: &usize| {
                    present.get(number).cloned().ok_or_else(|| {
                        let last = count - 1;
                        Usage(format!("{device} names GPU {number}, but {owner}'s end at {last}"))
                    })
                };
                numbers.iter().map(numbered).collect::<Result<_, _>>()?
            }
            Device::Auto | Device::Cuda(None) => present.to_vec(),
        };
        let Some(sizes) = self.sizes.as_ref().filter(|_| !gpus.is_empty()) else { return Ok(gpus) };
        if ![1, gpus.len()].contains(&sizes.len()) {
            return Err(Usage(format!(
                "{memory} has {} sizes for {} GPUs; give one for all, or one for each",
                sizes.len(),
                gpus.len()
            )));
        }
        for (gpu, &size) in gpus.iter_mut().zip(sizes.iter().cycle()) {
            gpu.memory = gpu.memory.set(size);
        }
        Ok(gpus)
    }

    /// GPUs of the given sizes. One size stands for as many as the model is to span.
    pub fn imagined(&self, shards: Option<usize>) -> Result<Option<Vec<Gpu>>, Usage> {
        let sizes = match (&self.device, self.sizes.as_deref()) {
            (Device::Cpu, _) | (_, None) => return Ok(None),
            (_, Some(&[size])) => vec![size; shards.unwrap_or(1).min(MOST_GPUS)],
            (_, Some(sizes)) => sizes.to_vec(),
        };
        if sizes.len() > MOST_GPUS {
            let (origin, count) = (&self.origins[1], sizes.len());
            return Err(Usage(format!("{origin} has {count} sizes, but the most is {MOST_GPUS}")));
        }
        Ok(Some(sizes.into_iter().map(Gpu::of).collect()))
    }
}
