//! Positions as a bias of attention: ALiBi, and T5's relative buckets.
//!
//! Each is rounded where PyTorch rounds it. A logarithm's last bit can move a distance into the next
//! bucket.

use half::bf16;
use ir::{Bias, Memory, Vector};

use crate::Error;
use crate::builder::Builder;
use crate::config::{Config, most};
use crate::module::Module;
use crate::rope::power;

/// The slopes of ALiBi (Press et al., 2021).
fn slopes(heads: usize) -> impl Iterator<Item = f32> {
    let series = |count: usize| {
        let ratio = (-8.0 / count as f64).exp2() as f32;
        (1..=count).map(move |index| power(ratio, index as f32))
    };
    // Heads beyond a power of two take the slopes that lie between the others'.
    let whole = 1 << heads.ilog2();
    series(whole).chain(series(2 * whole).step_by(2)).take(heads)
}

pub fn alibi(builder: &mut Builder, heads: usize) -> Bias {
    Bias::Alibi { slopes: builder.vector(Vector::Constant(slopes(heads).collect())) }
}

/// With its slopes in bfloat16, as Falcon has them.
pub fn rounded_alibi(builder: &mut Builder, heads: usize) -> Bias {
    let rounded = slopes(heads).map(|slope| bf16::from_f32(slope).to_f32()).collect();
    Bias::RoundedAlibi { slopes: builder.vector(Vector::Constant(rounded)) }
}

/// T5's buckets of relative positions: one for each near distance, then ever wider ones.
#[derive(Clone, Copy)]
pub struct Buckets {
    count: usize,
    /// The distance from which all positions share the last bucket.
    reach: usize,
}

impl Buckets {
    /// T5's defaults. MPNet uses them whatever its configuration says.
    pub const USUAL: Self = Self { count: 32, reach: 128 };

    pub fn read(config: &Config) -> Result<Self, Error> {
        let (count_key, reach_key) =
            ("relative_attention_num_buckets", "relative_attention_max_distance");
        let count = config.size(count_key, Self::USUAL.count, most::DISTANCE)?;
        let reach = config.size(reach_key, Self::USUAL.reach, most::DISTANCE)?;
        if count < 4 {
            Err(config.refuse(count_key, "at least 4"))
        } else if reach <= count / 2 {
            Err(config.refuse(reach_key, format!("over half of `{count_key}`, which is {count}")))
        } else {
            Ok(Self { count, reach })
        }
    }

    /// Expands the `[buckets, heads]` table of `module` into a bias for each head and relative
    /// position.
    pub fn bias(self, builder: &mut Builder, module: Module, heads: usize, memory: Memory) -> Bias {
        let reach = self.reach as isize;
        let buckets: Vec<_> = (-reach..=reach).map(|offset| self.bucket(offset, memory)).collect();
        let row = |head| buckets.iter().map(move |bucket| bucket * heads + head);
        let indices = (0..heads).flat_map(row).collect();
        let tensor = module.tensor("weight", &[self.count, heads]);
        let table = builder.vector(Vector::Gathered { tensor, indices });
        Bias::Relative { table, reach: self.reach }
    }

    /// The bucket for `offset`, which is the key's position less the query's.
    fn bucket(self, offset: isize, memory: Memory) -> usize {
        let half = self.count / 2;
        match memory {
            Memory::Own => self.one_way(offset.min(0).unsigned_abs(), self.count),
            Memory::Source if offset > 0 => half + self.one_way(offset.unsigned_abs(), half),
            Memory::Source => self.one_way(offset.unsigned_abs(), half),
        }
    }

    fn one_way(self, distance: usize, count: usize) -> usize {
        let exact = count / 2;
        if distance < exact {
            return distance;
        }
        let log = |ratio: f64| ratio.ln() as f32;
        let share =
            log(f64::from(distance as f32 / exact as f32)) / log(self.reach as f64 / exact as f64);
        (exact + (share * (count - exact) as f32) as usize).min(count - 1)
    }
}
