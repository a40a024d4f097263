use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use plimsoll_store::{Checkpoint, Error, Weights};
use serde::Deserialize;
use serde_json::json;

use crate::{Folder, LFS_POINTER, fails, fixture};

const SAFETENSORS: &str = "model.safetensors";
const TORCH: &str = "pytorch_model.bin";
const FORMATS: [(&str, &str); 4] = [
    (SAFETENSORS, "checkpoints/all.safetensors"),
    (TORCH, "checkpoints/zip.bin"),
    (TORCH, "checkpoints/protocol4.bin"),
    (TORCH, "checkpoints/legacy.bin"),
];

#[derive(Deserialize)]
struct Expected {
    shape: Vec<usize>,
    bits: Vec<u32>,
}

fn expected() -> BTreeMap<String, Expected> {
    serde_json::from_slice(&fs::read(fixture("checkpoints/expected.json")).unwrap()).unwrap()
}

fn open(folder: &Folder) -> Result<Weights, Error> {
    folder.open().checkpoint()?.open()
}

fn whole(weights: &Weights, names: &[&str], shape: &[usize]) -> Result<Vec<f32>, Error> {
    let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
    let mut out = vec![0.0; shape.iter().product()];
    weights.read(weights.find(&names, shape)?, 0, &mut out).map(|()| out)
}

/// A safetensors file of one-dimensional tensors, each given as name, type, length and bytes.
fn safetensors(tensors: &[(&str, &str, usize, &[u8])]) -> Vec<u8> {
    let mut header = json!({});
    let mut data = Vec::new();
    for &(name, dtype, length, bytes) in tensors {
        let range = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": [length], "data_offsets": range});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
fn every_slice_of_every_format_equals_pytorch() {
    // NaNs differ in their payloads.
    let bits = |value: f32| (!value.is_nan()).then_some(value.to_bits());
    for (name, from) in FORMATS {
        let weights = open(&Folder::new("t5").copy(name, from)).unwrap();
        for (name, tensor) in expected() {
            // PyTorch cannot write float8 in its older format.
            if from.ends_with("legacy.bin") && matches!(&*name, "e4m3" | "e5m2") {
                continue;
            }
            let id = weights.find(std::slice::from_ref(&name), &tensor.shape).unwrap();
            let total = tensor.bits.len();
            for (start, end) in (0..=total.min(60)).flat_map(|a| (a..=total).map(move |b| (a, b))) {
                let mut out = vec![7.0; end - start];
                weights.read(id, start, &mut out).unwrap();
                let theirs = tensor.bits[start..end].iter().map(|&one| bits(f32::from_bits(one)));
                assert!(out.into_iter().map(bits).eq(theirs), "{from} {name} {start}..{end}");
            }
            fails(weights.read(id, total, &mut [0.0]), &[&name, "elements"]);
            fails(weights.read(id, usize::MAX, &mut [0.0]), &[&name, "elements"]);
        }
    }
    assert!(!Path::new("sprung").exists(), "a pickle's call was made");
}

#[test]
fn threads_read_long_slices_at_once() {
    let values: Vec<f32> = (0..100_000).map(|index| (index % 2039) as f32).collect();
    let bytes: Vec<u8> =
        values.iter().flat_map(|&v| half::f16::from_f32(v).to_le_bytes()).collect();
    let file = safetensors(&[("odd", "U8", 1, &[0]), ("long", "F16", values.len(), &bytes)]);
    let weights = open(&Folder::new("t5").write(SAFETENSORS, file)).unwrap();
    let id = weights.find(&["long".into()], &[values.len()]).unwrap();
    let mut out = vec![0.0; values.len()];
    std::thread::scope(|scope| {
        for (out, start) in out.chunks_mut(40_001).zip((0..).step_by(40_001)) {
            let weights = &weights;
            scope.spawn(move || weights.read(id, start, out).unwrap());
        }
    });
    assert_eq!(out, values);
}

#[test]
fn find_takes_the_first_name_present_and_checks_it() {
    for (file, from) in FORMATS {
        let weights = open(&Folder::new("t5").copy(file, from)).unwrap();
        assert_eq!(whole(&weights, &["absent", "scalar", "f32"], &[]).unwrap(), [2.5]);
        fails(whole(&weights, &["f32"], &[10, 6]), &[file, "f32", "[6, 10]", "[10, 6]"]);
        fails(whole(&weights, &["one", "two"], &[3]), &[file, "one or two", "[3]"]);
        fails(whole(&weights, &["positions"], &[4]), &[file, "positions", "I64"]);
    }
}

#[test]
fn quantized_weights_are_refused() {
    let file = safetensors(&[
        ("a.weight", "F8_E4M3", 1, &[0]),
        ("a.weight_scale", "F32", 1, &[0; 4]),
        ("b.qweight", "I32", 1, &[0; 4]),
    ]);
    let weights = open(&Folder::new("llama").write(SAFETENSORS, file)).unwrap();
    fails(whole(&weights, &["a.weight"], &[1]), &[SAFETENSORS, "quantized", "a.weight_scale"]);
    fails(whole(&weights, &["b.weight"], &[8]), &[SAFETENSORS, "quantized", "b.qweight"]);
}

fn sharded(second: &str) -> Folder {
    let index = json!({"weight_map": {"f32": "first.bin", "second": second}});
    let folder = Folder::new("t5").copy("first.bin", "checkpoints/legacy.bin");
    folder.json("pytorch_model.bin.index.json", &index)
}

#[test]
fn shards_make_one_checkpoint_that_can_cross_processes() {
    let folder = sharded("second.bin").copy("second.bin", "checkpoints/second.bin");
    let message = serde_json::to_string(&folder.open().checkpoint().unwrap()).unwrap();
    let weights = serde_json::from_str::<Checkpoint>(&message).unwrap().open().unwrap();
    assert_eq!(whole(&weights, &["scalar"], &[]).unwrap(), [2.5]);
    assert_eq!(whole(&weights, &["second"], &[2]).unwrap(), [2.0, 2.0]);
    fails(whole(&weights, &["second"], &[3]), &["second.bin"]);
}

#[test]
fn a_bad_index_is_named_before_loading() {
    let index = "pytorch_model.bin.index.json";
    fails(sharded("gone.bin").open().checkpoint(), &[index, "gone.bin"]);
    for name in ["../second.bin", "/second.bin", "a/../../second.bin", "..\\second.bin", ""] {
        fails(sharded(name).open().checkpoint(), &[index, "outside"]);
    }
    for content in [json!({}), json!({"weight_map": {}}), json!({"weight_map": {"a": 1}})] {
        fails(Folder::new("t5").json(index, &content).open().checkpoint(), &[index]);
    }
    fails(Folder::new("t5").open().checkpoint(), &["no weights", SAFETENSORS, TORCH]);
}

#[test]
fn a_truncated_file_or_a_pointer_is_named() {
    for (name, from) in FORMATS {
        let bytes = fs::read(fixture(from)).unwrap();
        for length in (0..bytes.len()).step_by(53).chain([bytes.len() - 1]) {
            fails(open(&Folder::new("t5").write(name, &bytes[..length])), &[name, "truncated"]);
        }
        fails(open(&Folder::new("t5").write(name, LFS_POINTER)), &[name, "git lfs pull"]);
        fails(open(&Folder::new("t5").write(name, "<html>Not Found</html>")), &[name, "not a"]);
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_values_but_never_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let expected = expected();
    for (file, from) in FORMATS {
        let original = fs::read(fixture(from)).unwrap();
        let mut refused = 0;
        let mut folder = Folder::new("t5");
        for _ in 0..1000 {
            let mut bytes = original.clone();
            bytes[random.usize(..original.len())] = random.u8(..);
            folder = folder.write(file, bytes);
            let Ok(weights) = open(&folder) else {
                refused += 1;
                continue;
            };
            for (name, tensor) in &expected {
                if let Err(error) = whole(&weights, &[name], &tensor.shape) {
                    assert!(error.to_string().contains(file), "{error}");
                }
            }
        }
        assert!(refused > 0, "{from}");
    }
}

#[test]
fn a_small_pickle_cannot_ask_for_much_memory_or_time() {
    let legacy = |tensors: &[u8]| {
        let file = [b"\x80\x02N.N.N.", tensors, b".]."].concat();
        open(&Folder::new("t5").write(TORCH, file))
    };
    fails(legacy(&[b'N'; 2_500_002]), &[TORCH, "over 2500000 values"]);
    let tensor = |key: &[u8]| {
        let start = b"}U\x01actorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\nT";
        legacy(&[start, &(key.len() as u32).to_le_bytes()[..], key, b"tQK\x00))tRs"].concat())
    };
    fails(tensor(b"0"), &["outside the data"]);
    fails(tensor(&[b'0'; 1025]), &["malformed"]);
}
