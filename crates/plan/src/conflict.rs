//! Settings and models that no amount of memory could satisfy.

use ir::Float;

use crate::PlanInputs;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("{flag} is {given}, but {reason}; set it from {least} to {most}, or leave it unset")]
    Setting { flag: &'static str, given: usize, reason: &'static str, least: usize, most: usize },
    #[error("config.json gives the model one position, but generating needs at least 2")]
    OnePosition,
    #[error(
        "--quantize (or HF_MODEL_QUANTIZE) names a format that a checkpoint is converted to beforehand, but \
         config.json has no `quantization_config`; give such a checkpoint, or use int8 or int4"
    )]
    NotQuantized,
    #[error(
        "the {name} has compute capability {}.{}, and GPUs older than the T4 (7.5) are not \
         supported; use a newer one, or --device cpu",
        .capability / 10,
        .capability % 10
    )]
    OldGpu { name: String, capability: u32 },
    #[error("--dtype is bfloat16, which the {0} does not have; use float16 or auto")]
    NoBfloat16(String),
    #[error(
        "the model's heads are {0} wide, but a GPU takes at most {most}; use --device cpu",
        most = cuda::LARGEST_HEAD
    )]
    WideHeads(usize),
    #[error(
        "the draft model (--draft-model) cannot be used, since {0}; give another, leave it out, or \
         set --speculate 0"
    )]
    Draft(String),
}

/// Checks the model and the requested settings against what the GPUs support.
pub(crate) fn check_gpus(inputs: &PlanInputs) -> Result<(), Conflict> {
    let PlanInputs { spec, requested, machine, .. } = inputs;
    let Some(oldest) = machine.gpus.iter().min_by_key(|gpu| gpu.capability) else { return Ok(()) };
    let name = oldest.name.clone();
    let capability = oldest.capability;
    let widest = spec.program.stores().map(|store| store.heads.size).max().unwrap_or(0);
    let most = machine.gpus.len();
    match requested.shards {
        _ if capability < cuda::LEAST_CAPABILITY => Err(Conflict::OldGpu { name, capability }),
        _ if capability < cuda::BFLOAT16_CAPABILITY && requested.dtype == Some(Float::Bfloat16) => {
            Err(Conflict::NoBfloat16(name))
        }
        _ if widest > cuda::LARGEST_HEAD => Err(Conflict::WideHeads(widest)),
        Some(given) if !(1..=most).contains(&given) => {
            Err(shards(given, "there are not that many GPUs", most))
        }
        _ => Ok(()),
    }
}

pub(crate) fn shards(given: usize, reason: &'static str, most: usize) -> Conflict {
    Conflict::Setting { flag: "--num-shard (or SM_NUM_GPUS)", given, reason, least: 1, most }
}
