//! Reading the checkpoints that `tools/reference/quantized.py` has each quantizer write. `reference.rs`
//! checks their answers.

use std::fs;
use std::path::{Path, PathBuf};

use ir::{Channel, Format, GROUP};
use plimsoll_engine::{Facts, Model, Options, Tensors};
use serde_json::{Value, json};
use store::{Repository, Source};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/quantized")
}

fn open(folder: &Path) -> Result<(Model, Tensors), String> {
    let source = Source { model: folder.to_str().unwrap().to_owned(), ..Source::default() };
    let repository = Repository::open(&source).unwrap();
    let options = Options { facts: Facts::read(&repository).unwrap(), ..Options::default() };
    let model = options.model(repository.config()).map_err(|error| error.to_string())?;
    let tensors = Tensors::open(&repository.checkpoint().unwrap(), &model);
    Ok((model, tensors.map_err(|error| error.to_string())?))
}

/// Checks each weight that a device would get against the decoded one. Returns how many matrices keep
/// their levels.
fn check_levels(folder: &Path) -> Result<usize, String> {
    let (model, tensors) = open(folder)?;
    let kept = model.program.matrices.iter().filter_map(|it| Some((it, it.quantized?.format?)));
    for (matrix, format) in kept.clone() {
        // From an odd channel on, as a thread's share may be.
        let (inputs, outputs, expert) = (matrix.inputs(), 3..matrix.outputs(), matrix.experts - 1);
        let mut exact = vec![0.0; outputs.len() * inputs];
        matrix.read(&tensors, expert, outputs.clone(), &mut exact).map_err(|error| error.0)?;
        let mut records = vec![0f32; outputs.len() * Channel::bytes(inputs) / 4];
        let records = bytemuck::cast_slice_mut(&mut records);
        // With no room for floats, nothing can be rounded.
        matrix
            .read_levels((&tensors, format), expert, outputs, records, &mut [])
            .map_err(|error| error.0)?;
        let order = matrix.order(&tensors, expert).unwrap();
        for (record, exact) in records.chunks(Channel::bytes(inputs)).zip(exact.chunks(inputs)) {
            let Channel { scale, groups, levels } = Channel::new(record);
            for (index, &input) in order.iter().enumerate() {
                let (level, group) = (levels[index], groups[index / GROUP]);
                let value = match format {
                    Format::Int8 => level.cast_signed().into(),
                    Format::Int4 { has_zeros } => {
                        f32::from(level) - if has_zeros { group.zero } else { 8.0 }
                    }
                    Format::Grouped(code) => code.value(level),
                    Format::Float(_) => unreachable!(),
                };
                let (found, exact) = (value * group.scale * scale, exact[input as usize]);
                assert!(
                    (found - exact).abs() <= 1e-6 * exact.abs(),
                    "{}: {found} for {exact}",
                    folder.display()
                );
            }
        }
    }
    Ok(kept.count())
}

#[test]
fn every_format_keeps_its_own_levels_scales_and_zeros() {
    for entry in fs::read_dir(fixtures()).unwrap() {
        let folder = entry.unwrap().path();
        assert!(check_levels(&folder).unwrap() >= 2, "{}", folder.display());
    }
}

#[test]
fn a_configuration_that_is_not_the_weights_own_is_refused() {
    for (name, pointer, value, named) in [
        ("gptq", "/quantization_config/checkpoint_format", json!("gptq_v2"), "zero point (7)"),
        ("gptq-act-order", "/quantization_config/desc_act", json!(false), "no groups of 64 inputs"),
        ("gptq-asymmetric", "/quantization_config/quant_method", json!("awq"), "bits"),
        ("awq-32", "/quantization_config/group_size", json!(128), "no groups of 64 inputs"),
        ("awq", "/intermediate_size", json!(128), "config.json implies"),
        ("bnb-nf4", "/quantization_config/bnb_4bit_quant_type", json!("fp4"), "fp4 cannot hold"),
        ("fp8-channels", "/quantization_config", json!(null), "needs the `quantization_config`"),
    ] {
        let copy = tempfile::tempdir().unwrap();
        fs::copy(
            fixtures().join(name).join("model.safetensors"),
            copy.path().join("model.safetensors"),
        )
        .unwrap();
        let mut config: Value =
            serde_json::from_slice(&fs::read(fixtures().join(name).join("config.json")).unwrap())
                .unwrap();
        *pointer.split('/').skip(1).fold(&mut config, |object, key| &mut object[key]) = value;
        fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
        let message = check_levels(copy.path()).unwrap_err();
        assert!(message.contains(named), "{name}: {message}");
    }
}
