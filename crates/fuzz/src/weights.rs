//! PyTorch's pickles, in both of their containers, and safetensors.

use std::fs;

use store::Checkpoint;

pub fn seeds() -> Vec<Vec<u8>> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../store/tests/fixtures/checkpoints");
    let names = ["legacy.bin", "zip.bin", "protocol4.bin", "second.bin", "all.safetensors"];
    names.map(|name| fs::read(format!("{folder}/{name}")).unwrap()).into()
}

/// Every tensor of floats that a file lists can be read.
pub fn parse(input: &[u8]) -> bool {
    let suffix = if input.get(8) == Some(&b'{') { ".safetensors" } else { ".bin" };
    let file = tempfile::Builder::new().suffix(suffix).tempfile().unwrap();
    fs::write(&file, input).unwrap();
    let Ok(weights) = Checkpoint::new(vec![file.path().into()]).unwrap().open() else {
        return false;
    };
    for tensor in weights.list().iter().filter(|tensor| tensor.is_float) {
        let count: usize = tensor.shape.iter().product();
        let out = &mut [0.0; 8][..count.min(8)];
        for start in [0, count - out.len()] {
            weights.read(tensor.id, start, out).unwrap();
        }
    }
    true
}
