//! The hardware that a model is planned for.

use serde::{Deserialize, Serialize};

/// A little less than the smaller A100 has.
const A100_BYTES: usize = 39 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub memory: MemoryBudget,
    /// Threads that compute, if the model runs on the CPU.
    pub threads: usize,
    /// If this is empty, the model runs on the CPU.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub memory: MemoryBudget,
    /// The compute capability, as 86 for 8.6.
    pub capability: u32,
    /// The peak memory bandwidth, in bytes a second, if it is known.
    pub bandwidth: Option<f64>,
}

/// How much of the host's or a GPU's memory there is to plan with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryBudget {
    /// The bytes that the plan may take.
    pub bytes: usize,
    /// The physical size, beyond which no flag can raise `bytes`. `None` for hypothetical hardware.
    pub installed: Option<usize>,
}

impl MemoryBudget {
    /// A budget on hypothetical hardware, which a fix may enlarge to any size.
    pub const fn of(bytes: usize) -> Self {
        Self { bytes, installed: None }
    }

    pub const fn installed(bytes: usize) -> Self {
        Self { bytes, installed: Some(bytes) }
    }

    /// Changes the budget to `bytes`, or to the physical size if that is less.
    pub fn set(self, bytes: usize) -> Self {
        Self { bytes: bytes.min(self.installed.unwrap_or(bytes)), ..self }
    }
}

impl Gpu {
    /// A recent GPU of which only the size is known. If it is large enough it may be an A100, on
    /// which NCCL takes more.
    pub fn of(bytes: usize) -> Self {
        let memory = MemoryBudget::of(bytes);
        let is_a100 = bytes >= A100_BYTES;
        let capability = if is_a100 { cuda::BFLOAT16_CAPABILITY } else { cuda::A10G_CAPABILITY };
        Self { name: "GPU".into(), memory, capability, bandwidth: None }
    }
}
