//! The float types of checkpoints, and their conversion to float32.

use half::f16;
use half::slice::HalfFloatSliceExt;

const _: () = assert!(cfg!(target_endian = "little"), "checkpoints are read as they are stored");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    F8E5M2,
    F8E4M3,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::F8E5M2 | Self::F8E4M3 => 1,
        }
    }

    /// As safetensors spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F64 => "F64",
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::F8E5M2 => "F8_E5M2",
            Self::F8E4M3 => "F8_E4M3",
        }
    }

    /// Widens `stored` to float32. It is aligned for this type, and holds as many values as `out`.
    pub fn convert(self, stored: &[u8], out: &mut [f32]) {
        match self {
            Self::F64 => map(stored, out, |value: f64| value as f32),
            Self::F32 => out.copy_from_slice(bytemuck::cast_slice(stored)),
            Self::F16 => bytemuck::cast_slice::<u8, f16>(stored).convert_to_f32_slice(out),
            Self::Bf16 => map(stored, out, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            Self::F8E5M2 => {
                map(stored, out, |bits: u8| f16::from_bits(u16::from(bits) << 8).into())
            }
            Self::F8E4M3 => map(stored, out, from_e4m3),
        }
    }
}

fn map<T: bytemuck::Pod>(stored: &[u8], out: &mut [f32], convert: impl Fn(T) -> f32) {
    for (out, &value) in out.iter_mut().zip(bytemuck::cast_slice(stored)) {
        *out = convert(value);
    }
}

/// Moved into a float16, the bits are right but for the exponent's bias: 15 in place of 7.
fn from_e4m3(bits: u8) -> f32 {
    let sign = u16::from(bits & 0x80);
    let magnitude = u16::from(bits & 0x7f);
    match magnitude {
        0x7f => f32::NAN,
        _ => f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0,
    }
}
