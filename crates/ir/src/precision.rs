//! How weights and the KV cache are stored. Everything else is always float32.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Matrix;

/// A floating-point storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Float {
    Float32,
    Bfloat16,
    Float16,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Bfloat16 | Self::Float16 => 2,
        }
    }
}

/// An integer format that matrices are rounded to while they load. The finest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// One scale per output channel.
    Int8,
    /// A scale for each group of a channel's inputs.
    Int4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precision {
    /// The dtype of the KV cache, and of matrices unless they are quantized.
    pub float: Float,
    pub quantization: Option<Quantization>,
}

impl Precision {
    pub fn quantization_of(self, matrix: &Matrix) -> Option<Quantization> {
        self.quantization.min(matrix.coarsest)
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Float32 => "float32",
            Self::Bfloat16 => "bfloat16",
            Self::Float16 => "float16",
        })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.quantization {
            Some(quantization) => write!(f, "{quantization} weights, {} cache", self.float),
            None => write!(f, "{}", self.float),
        }
    }
}
