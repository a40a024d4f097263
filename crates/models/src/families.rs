//! The families of models, each in a file with its variations.

mod bart;
mod bert;
mod bloom;
mod cohere;
mod falcon;
mod gemma;
mod gpt2;
mod gpt_oss;
mod gptj;
mod llama;
mod mixtral;
mod olmo2;
mod opt;
mod phi3;
mod qwen3_next;
mod starcoder2;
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
    bart::M2M100,
    llama::FAMILY,
    llama::MISTRAL,
    llama::QWEN2,
    llama::QWEN3,
    llama::GRANITE,
    llama::SMOLLM3,
    gemma::FAMILY,
    gemma::GEMMA2,
    gemma::GEMMA3,
    phi3::FAMILY,
    olmo2::FAMILY,
    cohere::FAMILY,
    starcoder2::FAMILY,
    mixtral::FAMILY,
    mixtral::QWEN3,
    mixtral::GRANITE,
    gpt_oss::FAMILY,
    qwen3_next::FAMILY,
    qwen3_next::QWEN3_5,
    qwen3_next::QWEN3_5_MOE,
    falcon::FAMILY,
    gpt2::FAMILY,
    gpt2::STARCODER,
    gptj::FAMILY,
    gptj::NEOX,
    gptj::PHI,
    opt::FAMILY,
    bloom::FAMILY,
    bloom::MPT,
    bert::FAMILY,
    bert::ROBERTA,
    bert::DISTILBERT,
    bert::MPNET,
];

/// The types of models that also see images. Their text is served, as their `text_config` has it.
pub const MULTIMODAL: [&str; 3] = ["gemma3", "qwen3_5", "qwen3_5_moe"];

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
    /// A decoder that only generates. It is named after its first type.
    const fn causal(
        model_types: &'static [&'static str],
        architectures: &'static [&'static str],
        token_defaults: &'static [(&'static str, u32)],
        describe: fn(&Config, Purpose) -> Described,
    ) -> Self {
        Self {
            name: model_types[0],
            model_types,
            architectures,
            token_defaults,
            encoder_tasks: &[],
            describe,
        }
    }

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
