//! The families of models, one to a file.

mod bart;
mod falcon;
mod gpt2;
mod llama;
mod t5;

use ir::Program;

use crate::Error;
use crate::config::Config;

pub const FAMILIES: &[Family] =
    &[t5::FAMILY, bart::FAMILY, llama::FAMILY, falcon::FAMILY, gpt2::FAMILY];

/// A program, and its limit on positions if it has one.
type Described = Result<(Program, Option<usize>), Error>;

pub struct Family {
    pub name: &'static str,
    /// The values of `model_type` that choose this family.
    pub model_types: &'static [&'static str],
    /// The classes whose checkpoints can generate text.
    pub architectures: &'static [&'static str],
    pub token_defaults: &'static [(&'static str, u32)],
    pub describe: fn(&Config) -> Described,
}
