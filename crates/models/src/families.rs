//! The families of models, each in a file with its variations.

mod bart;
mod bert;
mod bloom;
mod clip;
mod cohere;
mod deberta;
mod falcon;
mod gemma;
mod gpt2;
mod gpt_oss;
mod gptj;
mod llama;
mod mixtral;
mod modernbert;
mod olmo2;
mod opt;
mod phi3;
mod qwen3_next;
mod rotary_bert;
mod starcoder2;
mod t5;
mod vit;
mod whisper;

use ir::Program;

use crate::config::Config;
use crate::{Error, Media, Purpose};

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
    bert::ELECTRA,
    bert::ALBERT,
    modernbert::FAMILY,
    deberta::FAMILY,
    rotary_bert::NOMIC,
    rotary_bert::GTE,
    whisper::FAMILY,
    vit::FAMILY,
    vit::DINOV2,
    clip::FAMILY,
    clip::SIGLIP,
];

/// The types of models that also see images. Their text is served, as their `text_config` has it.
pub const MULTIMODAL: [&str; 3] = ["gemma3", "qwen3_5", "qwen3_5_moe"];

/// A program, and its limit on positions if it has one.
type Described = Result<(Program, Option<usize>), Error>;

type ReadMedia = fn(&Config) -> Result<Media, Error>;

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type` that choose this family.
    pub model_types: &'static [&'static str],
    /// The classes whose checkpoints can generate text.
    pub architectures: &'static [&'static str],
    /// Token ids, such as `eos_token_id`, that transformers' configuration class has as defaults.
    pub token_defaults: &'static [(&'static str, u32)],
    /// What else it can be run for. If it cannot generate, the first is that of a checkpoint that has
    /// no head.
    pub other_purposes: &'static [Purpose],
    pub media: Option<ReadMedia>,
    pub describe: fn(&Config, Purpose) -> Described,
}

impl Family {
    /// A decoder alone. It is named after its first type.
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
            other_purposes: &[
                Purpose::Features,
                Purpose::Sequences,
                Purpose::Tokens,
                Purpose::Spans,
                Purpose::Verdicts,
            ],
            media: None,
            describe,
        }
    }

    /// Whether it is a decoder alone, whose file knows only the head that generates.
    pub fn is_decoder(&self) -> bool {
        self.other_purposes.contains(&Purpose::Verdicts)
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
