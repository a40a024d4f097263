//! What a recording says, as the pipeline and as OpenAI's API give it.

use serde::Serialize;

#[derive(Debug, Default)]
pub struct Transcript {
    pub text: String,
    /// Its English name, if the model tells languages apart.
    pub language: Option<String>,
    pub seconds: f64,
    pub chunks: Vec<Chunk>,
    pub segments: Vec<Segment>,
}

/// What the pipeline finds between two timestamps. The last may have no end.
#[derive(Debug, Default)]
pub struct Chunk {
    pub text: String,
    pub seconds: [Option<f64>; 2],
}

/// Serializes as OpenAI's. The last four fields are those of its whole window.
#[derive(Debug, Serialize)]
pub struct Segment {
    pub id: usize,
    /// The frame at which its window begins.
    pub seek: usize,
    pub start: f64,
    pub end: f64,
    pub text: String,
    pub tokens: Vec<u32>,
    pub temperature: f32,
    pub avg_logprob: f32,
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
}
