//! Sixteen float32 lanes, whatever the processor's registers hold.
//!
//! Kernels are written once against [`Simd`], so every instruction set shares their layouts and
//! their order of summation. A `Simd` value is proof that its instructions exist: it can only be
//! made by detecting them, and vectors can only be made from it. That is the contract of every
//! `unsafe` block in this module.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod element;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

pub use self::element::{E4m3, E5m2, Element, map, round_to_bf16, widen_bf16};
use crate::sizes::CACHE_LINE;

pub const LANES: usize = 16;

pub type Lanes<T = f32> = [T; LANES];

/// Keeps vectors on the stack from straddling cache lines.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// The largest [`Simd::TILE_ROWS`].
pub const MAX_TILE_ROWS: usize = 12;

pub trait Simd: Copy + Sync {
    type Floats: Floats;
    type Integers: Copy;

    /// How many vectors fit in registers beside a broadcast value.
    const REGISTERS: usize;
    /// How many rows a kernel multiplies at once.
    const TILE_ROWS: usize;
    /// Added to an 8-bit weight to store it: 128 if the instruction takes that operand as unsigned.
    const OFFSET: u8 = 128;
    /// Whether a lane's sum of bytes is two `i16`, as on x86 without VNNI. Each takes the products
    /// of its own two bytes, which saturate together, and wraps as they are added to it.
    const SUMS_HALVES: bool;

    /// Runs `work` with this instruction set enabled. Only code inlined into it benefits, so
    /// `work` and all that it calls must be `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, lanes: &Lanes) -> Self::Floats;
    fn load_bf16(self, lanes: &Lanes<bf16>) -> Self::Floats;
    fn load_f16(self, lanes: &Lanes<f16>) -> Self::Floats;
    fn round_to_f16(self, values: Self::Floats) -> Lanes<f16>;

    #[inline(always)]
    fn transpose(self, rows: &[Lanes; LANES]) -> [Lanes; LANES] {
        std::array::from_fn(|column| std::array::from_fn(|row| rows[row][column]))
    }

    /// For each word, the entry of `table` that its four bits from `shift` on number.
    #[inline(always)]
    fn look_up(self, table: &Lanes, words: &Lanes<u32>, shift: u32) -> Self::Floats {
        self.load(&map(words, |word| table[(word >> shift) as usize % LANES]))
    }

    fn splat_word(self, word: u32) -> Self::Integers;
    fn load_words(self, lanes: &Lanes<u32>) -> Self::Integers;
    /// The low or the high half of each byte, as a byte.
    fn load_nibbles(self, lanes: &Lanes<u32>, high: bool) -> Self::Integers;
    /// Adds to each lane of `sums` the dot product of its four stored bytes and four `i8`.
    fn dot_bytes(
        self,
        sums: Self::Integers,
        stored: Self::Integers,
        signed: Self::Integers,
    ) -> Self::Integers;
    /// The values of the sums that [`Self::dot_bytes`] makes.
    fn to_floats(self, sums: Self::Integers) -> Self::Floats;
}

/// AVX-512 BF16, which no processor has without VNNI.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub trait DotBf16: Simd {
    /// Adds to each lane of `sums` the dot product of the two `bf16` in that lane of `a` and `b`.
    fn dot_bf16(self, sums: Self::Floats, a: Self::Integers, b: Self::Integers) -> Self::Floats;
    fn round_to_bf16(self, values: Self::Floats) -> Lanes<bf16>;
    fn interleave(self, first: Lanes<bf16>, second: Lanes<bf16>) -> Lanes<[bf16; 2]>;
}

pub trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn lanes(self) -> Lanes;
    /// `self × factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each pair of lanes. It gives `other` where either is NaN, as does `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// `then` where `self < limit`, else `otherwise`.
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;
    fn any_above(self, limit: Self) -> bool;
    /// Shifts each lane's low bits into its exponent.
    fn into_exponent(self) -> Self;
    /// The lowest eight bits of each lane.
    #[inline(always)]
    fn low_bytes(self) -> Lanes<u8> {
        map(&self.lanes(), |lane| lane.to_bits() as u8)
    }
    /// Exchanges each lane with the one whose index differs from its own by the bit `BIT`.
    fn exchange<const BIT: usize>(self) -> Self;

    /// Combines each lane with the one 8 further on, then 4, 2 and 1, on every instruction set.
    #[inline(always)]
    fn sum(self) -> f32 {
        fold(self.lanes(), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        fold(self.lanes(), |a, b| if a > b { a } else { b })
    }
}

#[inline(always)]
fn fold(mut lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
fn exchanged<const BIT: usize>(lanes: Lanes) -> Lanes {
    let mut exchanged = lanes;
    for lane in 0..LANES {
        exchanged[lane] = lanes[lane ^ BIT];
    }
    exchanged
}

/// Hints that the cache line at `address` will be read soon. Any address will do.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// The same for a line that will be written. A store to a line that another core also holds would
/// have to wait for it, and hold up every later store.
#[inline(always)]
fn prefetch_to_write(address: usize) {
    // SAFETY: every 64-bit processor has the instruction or ignores it, and it never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack));
    }
}

#[inline(always)]
pub fn prefetch_all_to_write(address: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch_to_write(address + line * CACHE_LINE);
    }
}

/// Hints that all of `item` will be used soon.
#[inline(always)]
pub fn prefetch_all<T: ?Sized>(item: &T) {
    for offset in (0..size_of_val(item)).step_by(CACHE_LINE) {
        prefetch(std::ptr::from_ref(item).addr() + offset);
    }
}

/// Evaluates `$body` with the constants `$rows` equal to `$count`, which is at most `$most`, and
/// `$vectors` the vectors per row, 1, 2 or 4, that the registers of `$simd` then hold.
macro_rules! with_tile {
    ($simd:ty, $most:expr, $count:expr, |$rows:ident, $vectors:ident| $body:expr) => {
        $crate::simd::with_tile!(
            @ $simd, $most, $count, $rows, $vectors, $body, 1 2 3 4 5 6 7 8 9 10 11 12
        )
    };
    (
        @ $simd:ty, $most:expr, $count:expr, $rows:ident, $vectors:ident, $body:expr,
        $($size:literal)*
    ) => {
        match $count {
            $($size if const { $size <= $most } => {
                const $rows: usize = $size;
                // Each vector takes a register for its operand too, hence the `+ 1`.
                if const { 4 * ($size + 1) <= <$simd>::REGISTERS } {
                    const $vectors: usize = 4;
                    $body
                } else if const { 2 * ($size + 1) <= <$simd>::REGISTERS } {
                    const $vectors: usize = 2;
                    $body
                } else {
                    const $vectors: usize = 1;
                    $body
                }
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(crate) use with_tile;

/// Implements the four arithmetic operators for `$vector` from an expression each.
macro_rules! arithmetic {
    ($vector:ty, |$a:ident, $b:ident| $($operator:ident $method:ident: $body:expr),* $(,)?) => {
        $(impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        })*
    };
}
use arithmetic;
