//! A model that Python loads has no plan, but its weights alone may show that it cannot fit.

use anyhow::Result;
use handler::{Runner, Serving};
use plan::{Bytes, Instance};
use store::Repository;

use super::subject::weight_bytes;
use crate::failure::DoesNotFit;
use crate::settings::{Device, Settings};

/// `stored` is the size of the model's files, unless they are on the Hub.
pub fn check(
    settings: &Settings,
    serving: &Serving,
    repository: Option<&Repository>,
    stored: Option<u64>,
    instance: &Instance,
) -> Result<()> {
    let described = || weight_bytes(repository?, &tasks::Settings::default()).ok();
    let bytes = match store::is_archive_name(&settings.model) {
        // Only its outline has been read, and it is compressed.
        true => stored.max(described()),
        false => repository.and_then(weights).or_else(described).or(stored),
    };
    let Some(bytes) = bytes else { return Ok(()) };
    let is_fallback = matches!(serving.runner, Runner::Fallback { .. });
    let widening = repository.filter(|_| is_fallback).and_then(|it| widening(settings, it));
    let needed = (bytes as f64 * widening.unwrap_or(1.0)) as usize;

    let gpus = instance.machine.gpus.iter().map(|gpu| gpu.memory.bytes);
    let (room, place) = match gpus.clone().max().filter(|_| settings.device != Device::Cpu) {
        None => (instance.machine.memory.bytes, "memory"),
        Some(one) if is_fallback => (one, "the one GPU that the fallback uses"),
        Some(_) => (gpus.sum(), "GPU memory"),
    };
    if needed <= room {
        return Ok(());
    }
    let is_wide = widening.is_some() && settings.dtype.0.is_none_or(|it| it.bytes() > 2);
    let halve = if is_wide && needed / 2 <= room { "--dtype float16 or bfloat16, " } else { "" };
    let [needed, room] = [needed, room].map(Bytes);
    Err(DoesNotFit(format!(
        "the model does not fit: Python would load {needed} of weights, and {} has {room} of \
         {place}; give {halve}a larger --instance, or --force if it loads less than that",
        instance.name
    ))
    .into())
}

/// The size of the weights as they are stored: from their index, or else their files.
fn weights(repository: &Repository) -> Option<u64> {
    let of_files = || {
        let files = repository.weight_files().ok()?;
        // A Hub model's file is not downloaded until it is read.
        let sizes = files.shards.iter().map(|name| Some(repository.stream(name).ok()??.0));
        sizes.sum::<Option<u64>>()
    };
    let of_index = ["model.safetensors.index.json", "pytorch_model.bin.index.json"]
        .iter()
        .find_map(|name| repository.json(name).ok()??["metadata"]["total_size"].as_u64());
    of_index.or_else(of_files)
}

/// How many times larger the fallback makes them. It loads float32 unless `--dtype` says otherwise.
fn widening(settings: &Settings, repository: &Repository) -> Option<f64> {
    let config = repository.config();
    let stored = match config["dtype"].as_str().or(config["torch_dtype"].as_str())? {
        _ if config["quantization_config"].is_object() => return None,
        "float32" => 4.0,
        "float16" | "bfloat16" => 2.0,
        _ => return None,
    };
    Some(settings.dtype.0.map_or(4, |float| float.bytes()) as f64 / stored)
}
