//! What a model is planned for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub memory: Room,
    /// Threads that compute, if the model runs on the CPU.
    pub threads: usize,
    /// With none, it does.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub memory: Room,
    /// The compute capability, as 86 for 8.6.
    pub capability: u32,
    /// The memory's peak, in bytes a second, if it is known.
    pub bandwidth: Option<f64>,
}

/// The memory of the host or of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    /// What the plan may take.
    pub bytes: usize,
    /// What a flag could raise that to, if the hardware is settled.
    pub installed: Option<usize>,
}

impl Room {
    /// On hardware that could be any size.
    pub const fn of(bytes: usize) -> Self {
        Self { bytes, installed: None }
    }

    pub const fn installed(bytes: usize) -> Self {
        Self { bytes, installed: Some(bytes) }
    }

    /// With `bytes` for the plan, or as near as the hardware allows.
    pub fn set(self, bytes: usize) -> Self {
        Self { bytes: bytes.min(self.installed.unwrap_or(bytes)), ..self }
    }
}

impl Gpu {
    /// A recent GPU of which only the size is known.
    pub fn of(bytes: usize) -> Self {
        let (memory, capability) = (Room::of(bytes), cuda::BFLOAT16_CAPABILITY);
        Self { name: "GPU".into(), memory, capability, bandwidth: None }
    }
}
