//! Which GPUs the settings choose, and how much of each.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use engine::Gpus;
use plan::Gpu;

use crate::settings::{Device, Given, Settings, Usage};

/// The most GPUs that one machine has.
const MOST_GPUS: usize = 16;

/// The file that NVIDIA's driver makes on a machine, or in a container, that has a GPU.
const NVIDIA_DEVICE: &str = "/dev/nvidiactl";
/// The machine's hardware, which shows even with no driver, and in a container given no GPU.
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

fn has_a_gpu() -> bool {
    let is_nvidias_gpu = |device: fs::DirEntry| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").starts_with("0x10de") && read("class").starts_with("0x03")
    };
    Path::new(NVIDIA_DEVICE).exists()
        || cuda::Nvidia::list().is_ok_and(|listed| !listed.is_empty())
        || fs::read_dir(PCI_DEVICES).into_iter().flatten().flatten().any(is_nvidias_gpu)
}

/// The GPUs of this machine that the settings choose. `auto` gives up on a GPU only with a warning.
pub fn of_this_machine(settings: &Settings, given: &Given) -> Result<Gpus> {
    let origin = given.origin("device");
    let choice = GpuChoice::new(settings, given);
    let idle = |cause: &dyn std::fmt::Display| {
        tracing::warn!("THE GPU WILL BE IDLE: {cause}; --device cpu silences this");
        Gpus::default()
    };
    let mut gpus = match settings.device {
        Device::Cpu => Gpus::default(),
        Device::Emulated(count) => Gpus::emulated(count),
        Device::Cuda(_) => match Gpus::present() {
            Ok(gpus) if gpus.described.is_empty() => {
                bail!("{origin} asks for CUDA, but the driver lists no GPU")
            }
            Ok(gpus) => gpus,
            Err(cause) => bail!("{origin} asks for CUDA, but {cause}"),
        },
        Device::Auto => match Gpus::present() {
            Ok(gpus) if gpus.described.iter().any(|it| it.capability < cuda::LEAST_CAPABILITY) => {
                idle(&"GPUs older than the T4 are not supported")
            }
            Ok(gpus) if !gpus.described.is_empty() => gpus,
            _ if !has_a_gpu() => Gpus::default(),
            Ok(_) => idle(&"the driver lists none; see CUDA_VISIBLE_DEVICES"),
            Err(cause) => idle(&cause),
        },
    };
    gpus.described = choice.among(&gpus.described, "this machine")?;
    if let Device::Cuda(Some(numbers)) = &settings.device {
        gpus.numbers.clone_from(numbers);
    }
    if gpus.described.is_empty() {
        for field in ["num_shard", "gpu_memory"].into_iter().filter(|it| given.choice(it).is_some())
        {
            tracing::warn!(
                "{} has no effect on placement: the model runs on the CPU",
                given.origin(field)
            );
        }
    } else if !gpus.are_emulated {
        tracing::warn!(
            "the CUDA back end has been tested only by emulation; run `plimsoll selftest` here"
        );
    }
    Ok(gpus)
}

#[derive(Clone)]
pub struct GpuChoice {
    device: Device,
    pub sizes: Option<Vec<usize>>,
    /// The flags or variables that set the device and the GPUs' memory, for messages.
    origins: [String; 2],
}

impl GpuChoice {
    pub fn new(settings: &Settings, given: &Given) -> Self {
        let origins = ["device", "gpu_memory"].map(|field| given.origin(field));
        Self { device: settings.device.clone(), sizes: settings.gpu_memory.clone(), origins }
    }

    /// Chooses among the GPUs that `owner` has.
    pub fn among(&self, present: &[Gpu], owner: &str) -> Result<Vec<Gpu>, Usage> {
        let [device, memory] = &self.origins;
        let count = present.len();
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
            Device::Auto | Device::Cuda(None) | Device::Emulated(_) => present.to_vec(),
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

    /// Hypothetical GPUs of the sizes in `--gpu-memory`, or `None` if this machine has such GPUs. A
    /// single size stands for `shards` of them.
    pub fn imagined(&self, shards: Option<usize>) -> Result<Option<Vec<Gpu>>, Usage> {
        let sizes = match (&self.device, self.sizes.as_deref()) {
            (Device::Cpu | Device::Emulated(_), _) | (_, None) => return Ok(None),
            (_, Some(&[size])) => vec![size; shards.unwrap_or(1).min(MOST_GPUS)],
            (_, Some(sizes)) => sizes.to_vec(),
        };
        if sizes.len() > MOST_GPUS {
            let origin = &self.origins[1];
            let count = sizes.len();
            return Err(Usage(format!("{origin} has {count} sizes, but the most is {MOST_GPUS}")));
        }
        let present = Gpus::present().unwrap_or_default().described;
        let own = self.among(&present, "this machine").unwrap_or_default();
        let is_met = |(gpu, &size): (&Gpu, &usize)| gpu.memory.bytes == size;
        if own.len() >= sizes.len() && own.iter().zip(&sizes).all(is_met) {
            return Ok(None);
        }
        Ok(Some(sizes.into_iter().map(Gpu::of).collect()))
    }
}
