//! A checkpoint that has every tensor, and takes no memory.

use ir::{ReadError, Tensor, TensorSource};

/// Each element is a pure function of the seed, the tensor's first name and the element's index.
///
/// Matrices keep the scale of their input at any size. One-dimensional tensors lie around one,
/// as suits a norm's scale, unless they are named as biases, which lie around zero.
#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    pub seed: u64,
}

impl RandomWeights {
    pub const fn new(seed: u64) -> Self {
        Self { seed }
    }
}

impl TensorSource for RandomWeights {
    fn contains(&self, _: &Tensor) -> bool {
        true
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let name = tensor.names.first().map_or("", String::as_str);
        if start + out.len() > tensor.elements() {
            return Err(ReadError(format!("a read passes the end of the tensor `{name}`")));
        }
        let (center, spread) = match tensor.shape[..] {
            [_] if name.ends_with("bias") => (0.0, 0.25),
            [_] => (1.0, 0.25),
            // This gives a variance of one over the count of inputs.
            [.., inputs] => (0.0, (3.0 / inputs as f32).sqrt()),
            [] => (0.0, 1.0),
        };
        let stream = name.bytes().fold(mix(self.seed), |state, byte| mix(state ^ u64::from(byte)));
        for (out, index) in out.iter_mut().zip(start as u64..) {
            let uniform = (mix(stream.wrapping_add(index)) >> 40) as f32 / (1 << 23) as f32 - 1.0;
            *out = center + spread * uniform;
        }
        Ok(())
    }
}

/// Scatters the bits, by multiplying by 2⁶⁴ over the golden ratio and folding the high half down.
fn mix(bits: u64) -> u64 {
    (0..3).fold(bits, |bits, _| {
        let product = bits.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        product ^ (product >> 32)
    })
}
