//! Position encodings: RoPE, ALiBi and T5's relative buckets.
//!
//! Each is rounded where PyTorch rounds it. A frequency's last bit is multiplied by the position,
//! and a logarithm's last bit can move a distance into the next bucket.

use std::f32::consts::TAU;

use half::bf16;
use ir::{Bias, Memory, Vector};

use crate::builder::Builder;
use crate::config::{Config, Key, most};
use crate::module::Module;
use crate::{Error, Major};

/// Rotary embeddings (Su et al., 2021).
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// The longest sequence, once scaling has stretched it.
    pub positions: usize,
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear,
    Llama3,
}

const SCALINGS: &[(&str, Scaling)] =
    &[("default", Scaling::None), ("linear", Scaling::Linear), ("llama3", Scaling::Llama3)];

/// The key for the longest sequence that the model was trained on before it was stretched.
const ORIGINAL: &str = "original_max_position_embeddings";

impl Rope {
    /// Reads the RoPE frequencies and their scaling. `size_key` is the key that decides
    /// `head_size`, for an error to name.
    pub fn read(
        config: &Config,
        head_size: usize,
        size_key: impl Key,
        positions: usize,
    ) -> Result<Self, Error> {
        if !head_size.is_multiple_of(2) {
            let expected = format!("such that heads have an even size, not {head_size}");
            return Err(config.refuse(size_key, expected));
        }
        // transformers 5 saves the base and the scaling together, under a key that 4 passes over.
        let is_five = config.saved_by() == Major::Five;
        let parameters = match config.object("rope_scaling")? {
            None if is_five => config.object("rope_parameters")?,
            scaling => scaling,
        };
        let mut base = 10_000.0;
        for object in [config].into_iter().chain(parameters.as_ref().filter(|_| is_five)) {
            base = object.number("rope_theta", base)?;
            if object.number("partial_rotary_factor", 1.0)? != 1.0 {
                return Err(object.lacking("partial_rotary_factor", "1"));
            }
        }
        let exponents = (0..head_size).step_by(2).map(|index| index as f32 / head_size as f32);
        let frequencies = exponents.map(|exponent| power(base as f32, exponent).recip()).collect();
        let mut rope = Self { frequencies, positions };
        let Some(parameters) = parameters else { return Ok(rope) };
        parameters.require_unset("full_attention", "every layer must rotate alike")?;
        let scaling = match is_five {
            true => parameters.choice(["rope_type", "type"], SCALINGS)?.unwrap_or(Scaling::None),
            false => parameters.required_choice(["type", "rope_type"], SCALINGS)?,
        };
        match scaling {
            Scaling::None => {}
            Scaling::Linear => rope.stretch(&parameters)?,
            Scaling::Llama3 => rope.stretch_long_waves(config, &parameters)?,
        }
        Ok(rope)
    }

    /// Position interpolation (Chen et al., 2023). Here `max_position_embeddings` is the limit
    /// before scaling.
    fn stretch(&mut self, parameters: &Config) -> Result<(), Error> {
        let factor = parameters.number("factor", None)?;
        let original = parameters.size(ORIGINAL, self.positions, most::POSITIONS)?;
        self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
        let stretched = (original as f64 * factor) as usize;
        self.positions = stretched.clamp(self.positions, most::POSITIONS);
        Ok(())
    }

    /// Llama 3.1 stretches long waves, keeps short ones, and blends those between. Here
    /// `max_position_embeddings` is the limit after scaling.
    fn stretch_long_waves(&mut self, config: &Config, parameters: &Config) -> Result<(), Error> {
        let factor = parameters.number("factor", None)? as f32;
        let low = parameters.number("low_freq_factor", None)?;
        let high = parameters.number("high_freq_factor", None)?;
        let original = match config.saved_by() {
            Major::Four => parameters.number(ORIGINAL, None)?,
            Major::Five => {
                config.number(ORIGINAL, parameters.number(ORIGINAL, self.positions as f64)?)?
            }
        };
        if high < low {
            return Err(parameters.refuse("high_freq_factor", "at least `low_freq_factor`"));
        }
        for frequency in &mut self.frequencies {
            let wavelength = frequency.recip() * TAU;
            if wavelength >= (original / low) as f32 {
                *frequency /= factor;
            } else if wavelength >= (original / high) as f32 {
                let waves = wavelength.recip() * original as f32;
                let kept = (waves - low as f32) / (high - low) as f32;
                *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
            }
        }
        Ok(())
    }
}

/// `powf`, correctly rounded and so the same on every platform.
fn power(base: f32, exponent: f32) -> f32 {
    f64::from(base).powf(f64::from(exponent)) as f32
}

/// ALiBi (Press et al., 2021), with its slopes in bfloat16 as Falcon has them.
pub fn alibi(builder: &mut Builder, heads: usize) -> Bias {
    let series = |count: usize| {
        let ratio = (-8.0 / count as f64).exp2() as f32;
        (1..=count).map(move |index| bf16::from_f32(power(ratio, index as f32)).to_f32())
    };
    // Heads beyond a power of two take the slopes that lie between the others'.
    let whole = 1 << heads.ilog2();
    let slopes = series(whole).chain(series(2 * whole).step_by(2)).take(heads).collect();
    Bias::Alibi { slopes: builder.vector(Vector::Constant(slopes)) }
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
