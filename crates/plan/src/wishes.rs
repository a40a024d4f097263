//! What the user asked for.

use ir::{Float, Precision, Quantization};
use serde::{Deserialize, Serialize};

/// Whatever is `None` comes from the model and the memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wishes {
    pub dtype: Option<Float>,
    pub quantize: Quantize,
    pub max_input_tokens: Option<usize>,
    pub max_total_tokens: Option<usize>,
    pub max_batch_total_tokens: Option<usize>,
    pub max_batch_prefill_tokens: Option<usize>,
    pub max_batch_size: Option<usize>,
    pub max_concurrent_requests: Option<usize>,
    /// What bodies, tokenizing and queues may take.
    pub edge_bytes: Option<usize>,
    /// On, unless this says otherwise.
    pub prefix_caching: Option<bool>,
    /// The most drafted tokens for one sequence in one step.
    pub speculate: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantize {
    #[default]
    Never,
    IfNeeded,
    To(Quantization),
}

impl Wishes {
    /// The precision for a checkpoint saved in `saved`. It never depends on the memory.
    pub(crate) fn precision(&self, saved: Float, quantization: Option<Quantization>) -> Precision {
        // Beside quantized weights only the cache is 16 bits wide. Keys and values are small, so
        // float16's finer steps are worth more there than bfloat16's range.
        let usual = if quantization.is_some() { Float::Float16 } else { saved };
        Precision { float: self.dtype.unwrap_or(usual), quantization }
    }
}
