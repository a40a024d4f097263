//! The families of models, each in a file with its variations.

mod bart;
mod bert;
mod falcon;
mod gpt2;
mod llama;
mod t5;

use ir::Program;

use crate::config::Config;
use crate::{Error, Purpose};

pub const FAMILIES: &[Family] = &[
    t5::FAMILY,
    t5::MT5,
    bart::FAMILY,
    bart::MARIAN,
    bart::PEGASUS,
    bart::MBART,
    llama::FAMILY,
    llama::MISTRAL,
    llama::QWEN2,
    llama::QWEN3,
    falcon::FAMILY,
    gpt2::FAMILY,
    bert::FAMILY,
    bert::ROBERTA,
    bert::DISTILBERT,
    bert::MPNET,
];

/// A program, and its limit on positions if it has one.
type Described = Result<(Program, Option<usize>), Error>;

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type` that choose this family.
    pub model_types: &'static [&'static str],
    /// The classes whose checkpoints can generate text.
    pub architectures: &'static [&'static str],
    /// Token ids, such as `eos_token_id`, that transformers' configuration class has as defaults.
    pub token_defaults: &'static [(&'static str, u32)],
    /// The heads for encoder tasks that this family supports.
    pub encoder_tasks: &'static [Purpose],
    pub describe: fn(&Config, Purpose) -> Described,
}

impl Family {
    /// Whether a class's checkpoints can generate text. A trainer may have wrapped or renamed the
    /// class, as FSDP does, and transformers goes by `model_type` all the same.
    pub fn generates_as(&self, class: &str) -> bool {
        const CAUSAL: &str = "ForCausalLM";
        let is_alike = |known: &&str| {
            class.ends_with(known) || (class.ends_with(CAUSAL) && known.ends_with(CAUSAL))
        };
        self.architectures.iter().any(is_alike)
    }
}
