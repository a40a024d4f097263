//! The one place where an instruction set is chosen.

use std::fmt;
use std::iter::once;

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
use crate::simd::plain::Plain;
#[cfg(target_arch = "x86_64")]
use crate::simd::{
    avx2::Avx2,
    avx512::{Avx512, BF16, VNNI},
};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Kind);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Plain(Plain),
    /// The tiles and packed formats of AVX-512, on plain arithmetic.
    Emulated(Plain<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512 {
        simd: Avx512,
        vnni: Option<Avx512<VNNI>>,
        bf16: Option<Avx512<BF16>>,
        is_amd: bool,
    },
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Isa {
    /// Slowest first.
    pub fn available() -> Vec<Self> {
        once(Kind::Plain(Plain)).chain(detected().into_iter().flatten()).map(Self).collect()
    }

    /// Slow, and never among those `available`: it lets tests reach AVX-512's paths on any machine.
    pub fn emulated() -> Self {
        Self(Kind::Emulated(Plain))
    }

    /// Whether a loop that does little but read is quicker without prefetch hints, as on Zen 5.
    pub(crate) fn streams_unaided(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 { is_amd, .. } => is_amd,
            _ => false,
        }
    }

    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Kind::Plain(Plain)))
    }
}

#[cfg(target_arch = "x86_64")]
fn detected() -> [Option<Kind>; 4] {
    let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    let avx512 =
        |vnni, bf16| Avx512::detect().map(|simd| Kind::Avx512 { simd, vnni, bf16, is_amd });
    let vnni = Avx512::detect();
    let bf16 = Avx512::detect();
    [
        Avx2::detect().map(Kind::Avx2),
        avx512(None, None),
        vnni.and(avx512(vnni, None)),
        bf16.and(avx512(vnni, bf16)),
    ]
}

#[cfg(target_arch = "aarch64")]
fn detected() -> [Option<Kind>; 1] {
    [Neon::detect().map(Kind::Neon)]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn detected() -> [Option<Kind>; 0] {
    []
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Plain(_) => "plain",
            Kind::Emulated(_) => "emulated",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 { bf16: Some(_), .. } => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 { vnni: Some(_), .. } => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 { .. } => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
        })
    }
}

/// Evaluates `$body` with `$simd` bound to the [`crate::simd::Simd`] of `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            $crate::isa::Kind::Plain($simd) => $body,
            $crate::isa::Kind::Emulated($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx512 { simd: $simd, .. } => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Kind::Neon($simd) => $body,
        }
    };
}
pub(crate) use with_simd;
