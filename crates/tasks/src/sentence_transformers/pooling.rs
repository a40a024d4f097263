//! The `Pooling` module, which makes one vector of the tokens' vectors.

use engine::Rows;
use store::Major;

use super::keys::Keys;
use crate::error::{Error, StartError};
use crate::sentence_settings::Pool;
use crate::text::WindowedTokenizer;

pub struct Pooling {
    /// Their results are joined.
    modes: Vec<Mode>,
    pub includes_prompt: bool,
    /// Whether neither a file nor a setting says how to pool.
    is_assumed: bool,
    major: Major,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    First,
    Max,
    Mean,
    /// The sum, over the square root of the count.
    RootMean,
    /// By position.
    WeightedMean,
    Last,
}

/// In the order of joining, with each one's flag and its name as a `pooling_mode`.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls_token", "cls"),
    (Mode::Max, "max_tokens", "max"),
    (Mode::Mean, "mean_tokens", "mean"),
    (Mode::RootMean, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean_tokens", "weightedmean"),
    (Mode::Last, "lasttoken", "lasttoken"),
];

impl From<Pool> for Mode {
    fn from(pool: Pool) -> Self {
        match pool {
            Pool::Cls => Self::First,
            Pool::Mean => Self::Mean,
            Pool::LastToken => Self::Last,
            Pool::Splade => Self::Max,
        }
    }
}

impl Pooling {
    pub fn assumed(pool: Pool, major: Major) -> Self {
        Self { modes: vec![pool.into()], includes_prompt: true, is_assumed: true, major }
    }

    pub fn is_assumed_mean(&self) -> bool {
        self.is_assumed && self.modes == [Mode::Mean]
    }

    /// Takes the operator's choice in place of the model's.
    pub fn replace(&mut self, pool: Pool) -> Result<(), StartError> {
        if self.modes.len() > 1 || pool == Pool::Splade {
            let problem =
                "--pooling (POOLING) does not suit this task or this model's modules; leave it out";
            return Err(StartError::Setting(problem.into()));
        }
        (self.modes, self.is_assumed) = (vec![pool.into()], false);
        Ok(())
    }

    /// TEI's name for it, if TEI has it.
    pub fn name(&self) -> Option<&'static str> {
        match self.modes[..] {
            [Mode::First] => Some("cls"),
            [Mode::Mean] => Some("mean"),
            [Mode::Last] => Some("last_token"),
            [Mode::Max] if self.is_assumed => Some("splade"),
            _ => None,
        }
    }

    pub fn read(mut keys: Keys, major: Major) -> Result<Self, StartError> {
        let mut modes = Vec::new();
        for (mode, flag, _) in MODES {
            let usual = mode == Mode::Mean && major == Major::Four;
            if keys.take(&format!("pooling_mode_{flag}"))?.unwrap_or(usual) {
                modes.push(mode);
            }
        }
        if let Some(names) = keys.take::<Vec<String>>("pooling_mode")? {
            let look_up =
                |name: &String| Some(MODES.iter().find(|it| it.2.eq_ignore_ascii_case(name))?.0);
            let named: Option<Vec<_>> = names.iter().map(look_up).collect();
            modes = named
                .filter(|modes| (1..=MODES.len()).contains(&modes.len()))
                .ok_or_else(|| keys.lacks("pooling_mode", &names.into()))?;
        }
        if modes.is_empty() {
            modes.push(Mode::Mean);
        }
        let includes_prompt = keys.take("include_prompt")?.unwrap_or(true);
        keys.report_rest(&["embedding_dimension", "word_embedding_dimension"]);
        Ok(Self { modes, includes_prompt, is_assumed: false, major })
    }

    /// The tokens to leave out: as many as the prompt has alone, less the special token that ends it.
    pub fn count(&self, prompt: &str, text: &WindowedTokenizer) -> Result<usize, Error> {
        let (before, after) = text.frame(true);
        let last = usize::from(self.major == Major::Four || !after.is_empty());
        Ok((before.len() + text.ids(prompt)?.len() + after.len()).saturating_sub(last))
    }

    pub fn width(&self, of_token: usize) -> usize {
        of_token * self.modes.len()
    }

    /// What to ask of the engine. Pooling one row changes nothing, so it can do the usual kinds.
    pub fn rows(&self, tokens: usize, skipped: usize) -> Rows {
        match self.modes[..] {
            _ if skipped > 0 => Rows::All,
            [Mode::Mean] => Rows::Mean,
            [Mode::Max] => Rows::Max,
            [Mode::First] => Rows::At(vec![0]),
            [Mode::Last] => Rows::At(vec![tokens.saturating_sub(1)]),
            _ => Rows::All,
        }
    }

    /// `rows` are `width` wide. If all are skipped, the results are sentence-transformers' too.
    pub fn apply(&self, rows: &[f32], width: usize, skipped: usize) -> Vec<f32> {
        let positions = skipped..rows.len() / width;
        let count = positions.len().max(1) as f32;
        let weights = positions.clone().map(|at| at + 1).sum::<usize>().max(1) as f32;
        let pool = |mode: Mode, column: usize| {
            let mut values = positions.clone().map(|at| rows[at * width + column]);
            match mode {
                Mode::First if self.major == Major::Four => rows[column],
                Mode::First => values.next().unwrap_or(rows[column]),
                Mode::Last => values.next_back().unwrap_or(0.0),
                Mode::Max => values.fold(-1e9, f32::max),
                Mode::Mean => values.sum::<f32>() / count,
                Mode::RootMean => values.sum::<f32>() / count.sqrt(),
                Mode::WeightedMean => {
                    values.zip(skipped + 1..).map(|(x, n)| x * n as f32).sum::<f32>() / weights
                }
            }
        };
        let pooled = |&mode| (0..width).map(move |column| pool(mode, column));
        self.modes.iter().flat_map(pooled).collect()
    }
}
