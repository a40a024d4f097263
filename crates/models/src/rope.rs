//! Rotary embeddings (Su et al., 2021), and the ways to stretch them.
//!
//! Each number is rounded where PyTorch rounds it, since a frequency's last bit is multiplied by the
//! position.

use std::f32::consts::TAU;

use crate::config::{Config, most};
use crate::{Error, Major};

pub struct Rope {
    pub frequencies: Vec<f32>,
    /// LongRoPE: the length beyond which a sequence has other frequencies, and those.
    pub extension: Option<(usize, Vec<f32>)>,
    /// What multiplies the cosines and the sines.
    pub gain: f32,
    /// The longest sequence, once scaling has stretched it.
    pub positions: usize,
    base: f64,
}

/// How a family's configuration describes its rotation.
#[derive(Clone, Copy)]
pub struct RopeKeys {
    /// The key of the base, and its default.
    pub base: (&'static str, f64),
    /// The same for the share of a head that is rotated. Most families can only rotate all.
    pub share: Option<(&'static str, f64)>,
    pub scalings: &'static [(&'static str, Scaling)],
    /// The default of a top-level `original_max_position_embeddings`, if the family has that key.
    pub original: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Scaling {
    None,
    Linear,
    Llama3,
    Yarn,
    LongRope,
}

const BASE: &str = "rope_theta";
pub const SHARE: &str = "partial_rotary_factor";
/// The key for the longest sequence that the model was trained on before it was stretched.
const ORIGINAL: &str = "original_max_position_embeddings";

impl RopeKeys {
    pub const USUAL: Self = Self::with_base(10_000.0);

    pub const fn with_base(base: f64) -> Self {
        let scalings = &[
            ("default", Scaling::None),
            ("linear", Scaling::Linear),
            ("llama3", Scaling::Llama3),
            ("yarn", Scaling::Yarn),
            ("longrope", Scaling::LongRope),
        ];
        Self { base: (BASE, base), share: None, scalings, original: None }
    }
}

impl Rope {
    /// For `size` columns of each head, which is even.
    pub fn plain(base: f64, size: usize, positions: usize) -> Self {
        let frequencies = periods(base, size).map(f32::recip).collect();
        Self { frequencies, extension: None, gain: 1.0, positions, base }
    }

    pub fn read(
        config: &Config,
        keys: RopeKeys,
        head_size: usize,
        positions: usize,
    ) -> Result<Self, Error> {
        // transformers 5 saves the base and the scaling together, under a key that 4 passes over.
        let parameters = match config.object("rope_scaling")? {
            None if config.saved_by() == Major::Five => config.object("rope_parameters")?,
            scaling => scaling,
        };
        if let Some(parameters) = &parameters {
            parameters.require_unset("full_attention", "every layer must rotate alike")?;
        }
        Self::read_from(config, parameters, keys, head_size, positions)
    }

    /// The same, given the object that has the scaling.
    pub fn read_from(
        config: &Config,
        parameters: Option<Config>,
        keys: RopeKeys,
        head_size: usize,
        positions: usize,
    ) -> Result<Self, Error> {
        let is_five = config.saved_by() == Major::Five;
        let (share_key, share) = keys.share.unwrap_or((SHARE, 1.0));
        let mut base = config.number(keys.base.0, keys.base.1)?;
        let mut share = (config, share_key, config.number(share_key, share)?);
        if let Some(parameters) = parameters.as_ref().filter(|_| is_five) {
            base = parameters.number(BASE, base)?;
            if parameters.has(SHARE) {
                share = (parameters, SHARE, parameters.number(SHARE, None)?);
            }
        }
        let (holder, share_key, share) = share;
        let size = (head_size as f64 * share) as usize;
        if keys.share.is_none() && share != 1.0 {
            return Err(holder.lacking(share_key, "1"));
        } else if !size.is_multiple_of(2) || !(2..=head_size).contains(&size) {
            let expected =
                format!("such that an even part of a head is rotated, not {size} of {head_size}");
            return Err(match share == 1.0 {
                true => config.refuse(["head_dim", "num_attention_heads", "n_head"], expected),
                false => holder.refuse(share_key, expected),
            });
        }
        let mut rope = Self::plain(base, size, positions);
        let Some(parameters) = &parameters else { return Ok(rope) };
        let scaling = match is_five {
            true => {
                parameters.choice(["rope_type", "type"], keys.scalings)?.unwrap_or(Scaling::None)
            }
            false => parameters.required_choice(["type", "rope_type"], keys.scalings)?,
        };
        let original = || {
            let inner = parameters.size(ORIGINAL, positions, most::POSITIONS)?;
            let prefers_outer = is_five || matches!(scaling, Scaling::LongRope);
            match prefers_outer {
                true => config.size(ORIGINAL, keys.original.unwrap_or(inner), most::POSITIONS),
                false => Ok(inner),
            }
        };
        match scaling {
            Scaling::None => {}
            Scaling::Linear => rope.stretch(parameters)?,
            Scaling::Llama3 => rope.stretch_long_waves(parameters, original()? as f64)?,
            Scaling::Yarn => rope.read_yarn(parameters, original()?)?,
            Scaling::LongRope => {
                let has_outer = keys.original.is_some() || config.has(ORIGINAL);
                rope.extend(parameters, original()?, has_outer && !is_five)?;
            }
        }
        Ok(rope)
    }

    fn lengthen(&mut self, original: usize, factor: f64) {
        let stretched = (original as f64 * factor) as usize;
        self.positions = stretched.clamp(self.positions, most::POSITIONS);
    }

    /// Position interpolation (Chen et al., 2023). Here `max_position_embeddings` is the limit
    /// before scaling.
    fn stretch(&mut self, parameters: &Config) -> Result<(), Error> {
        let factor = parameters.number("factor", None)?;
        self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
        self.lengthen(parameters.size(ORIGINAL, self.positions, most::POSITIONS)?, factor);
        Ok(())
    }

    /// Llama 3.1 stretches long waves, keeps short ones, and blends those between. Here
    /// `max_position_embeddings` is the limit after scaling.
    fn stretch_long_waves(&mut self, parameters: &Config, original: f64) -> Result<(), Error> {
        let factor = parameters.number("factor", None)? as f32;
        let low = parameters.number("low_freq_factor", None)?;
        let high = parameters.number("high_freq_factor", None)?;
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

    fn read_yarn(&mut self, parameters: &Config, original: usize) -> Result<(), Error> {
        let factor = parameters.number("factor", self.positions as f64 / original as f64)?;
        // A zero stands for the default.
        let given = |key| match parameters.value(key).and_then(|it| it.as_f64()) {
            Some(0.0) => Ok(None),
            _ => parameters.optional(key, None),
        };
        let turns = [given("beta_fast")?.unwrap_or(32.0), given("beta_slow")?.unwrap_or(1.0)];
        self.yarn(factor, original, turns, parameters.flag("truncate", true)?);
        if let Some((own, of_all)) = given("mscale")?.zip(given("mscale_all_dim")?) {
            self.gain = (yarn_gain(factor, own) / yarn_gain(factor, of_all)) as f32;
        }
        self.gain = parameters.number("attention_factor", f64::from(self.gain))? as f32;
        Ok(())
    }

    /// YaRN (Peng et al., 2023) keeps the waves that make more than the first of `turns` in the
    /// original length, stretches those that make fewer than the second, and blends those between.
    pub fn yarn(&mut self, factor: f64, original: usize, turns: [f64; 2], truncates: bool) {
        let size = 2 * self.frequencies.len();
        let [low, high] = turns.map(|turns| {
            let period = original as f64 / (turns * std::f64::consts::TAU);
            size as f64 * period.ln() / (2.0 * self.base.ln())
        });
        let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
        let low = low.max(0.0);
        let high = high.min(size as f64 - 1.0);
        let span = if high == low { 0.001 } else { high - low } as f32;
        let blend = |(index, period): (usize, f32)| {
            let kept = 1.0 - ((index as f32 - low as f32) / span).clamp(0.0, 1.0);
            (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
        };
        self.frequencies = periods(self.base, size).enumerate().map(blend).collect();
        self.gain = yarn_gain(factor, 1.0) as f32;
        self.lengthen(original, factor);
    }

    /// LongRoPE (Ding et al., 2024) has a factor for each wave: one list for sequences within the
    /// original length, and another for those beyond.
    fn extend(
        &mut self,
        parameters: &Config,
        original: usize,
        is_implied: bool,
    ) -> Result<(), Error> {
        let count = self.frequencies.len();
        let read = |key| {
            let factors = parameters.numbers(key)?;
            if factors.len() != count || factors.iter().any(|it| !(1e-30..=1e30).contains(it)) {
                return Err(parameters.refuse(key, format!("a list of {count} positive numbers")));
            }
            let waves = periods(self.base, 2 * count).zip(factors);
            Ok(waves.map(|(period, factor)| (factor as f32 * period).recip()).collect())
        };
        self.extension = Some((original, read("long_factor")?));
        self.frequencies = read("short_factor")?;
        let implied = self.positions as f64 / original as f64;
        let factor = if is_implied { implied } else { parameters.number("factor", implied)? };
        let gain = (1.0 + factor.max(1.0).ln() / (original.max(2) as f64).ln()).sqrt();
        self.gain = parameters.number("attention_factor", gain)? as f32;
        Ok(())
    }
}

/// The inverse of each frequency.
fn periods(base: f64, size: usize) -> impl Iterator<Item = f32> {
    (0..size).step_by(2).map(move |index| power(base as f32, index as f32 / size as f32))
}

fn yarn_gain(factor: f64, weight: f64) -> f64 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

/// `powf`, correctly rounded and so the same on every platform.
pub fn power(base: f32, exponent: f32) -> f32 {
    f64::from(base).powf(f64::from(exponent)) as f32
}
