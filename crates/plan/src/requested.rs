//! What the user asked for.

use ir::{Float, Fp8, Precision, Quantization, Split};
use serde::{Deserialize, Serialize};

use crate::PlanInputs;

/// The precision, placement and limits that the settings ask for. The planner derives those left
/// `None` from the model and the memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Requested {
    pub dtype: Option<Float>,
    pub quantize: Quantize,
    /// `--kv-cache-dtype`, unless that is `auto`.
    pub cache: Option<Fp8>,
    /// The GPUs that one replica spans (`--num-shard`). On a CPU it has no effect.
    pub shards: Option<usize>,
    /// The only way in which the model may be split, if set.
    pub split: Option<Split>,
    pub max_input_tokens: Option<usize>,
    pub max_total_tokens: Option<usize>,
    pub max_batch_total_tokens: Option<usize>,
    pub max_batch_prefill_tokens: Option<usize>,
    pub max_batch_size: Option<usize>,
    pub max_concurrent_requests: Option<usize>,
    /// The memory for request handling: bodies, tokenizing and queues (`--edge-memory`).
    pub edge_bytes: Option<usize>,
    /// The part of `--memory` that others hold, such as Python workers. It is already subtracted
    /// from the machine's memory, and a suggested `--memory` adds it back.
    pub withheld_bytes: usize,
    /// The model must leave room for others, so it goes without the quick helper.
    pub is_one_of_several: bool,
    /// Prefix caching is on unless this turns it off.
    pub prefix_caching: Option<bool>,
    /// The most drafted tokens for one sequence in one step.
    pub speculate: usize,
}

impl Requested {
    /// The same, with the limits on a request's length, on a step and on concurrency left to the planner.
    pub(crate) fn with_usual_limits(&self) -> Self {
        Self {
            max_input_tokens: None,
            max_total_tokens: None,
            max_batch_prefill_tokens: None,
            max_batch_size: None,
            max_concurrent_requests: None,
            ..self.clone()
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantize {
    #[default]
    Never,
    /// Like `Never`, for a checkpoint that must be quantized.
    Already,
    IfNeeded,
    To(Quantization),
}

impl PlanInputs<'_> {
    /// The precision to run at with this quantization. The dtype never depends on how much memory
    /// there is.
    pub(crate) fn precision(&self, quantization: Option<Quantization>) -> Precision {
        let usual = match quantization {
            // Beside quantized weights only the cache is 16 bits wide. Keys and values are small,
            // so float16's finer steps are worth more there than bfloat16's range.
            Some(_) => Float::Float16,
            None if self.on_gpu() => self.sixteen_bits(),
            // In float32 a quantized checkpoint would be decoded, to several times its size.
            None if self.spec.is_quantized() && self.spec.float == Float::Float32 => Float::Float16,
            None => self.spec.float,
        };
        Precision {
            float: self.requested.dtype.unwrap_or(usual),
            quantization,
            cache: self.requested.cache,
        }
    }

    /// The 16-bit dtype to use. A GPU scales each row and channel into float16's range, so there
    /// bfloat16 is better only for a checkpoint that was saved in it.
    pub(crate) fn sixteen_bits(&self) -> Float {
        let gpus = &self.machine.gpus;
        let suits = self.spec.float == Float::Bfloat16
            && gpus.iter().all(|gpu| gpu.capability >= cuda::BFLOAT16_CAPABILITY);
        if suits || gpus.is_empty() { Float::Bfloat16 } else { Float::Float16 }
    }
}
