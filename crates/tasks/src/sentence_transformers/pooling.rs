//! The `Pooling` module, which makes one vector of the tokens' vectors.

use engine::Rows;
use store::Major;

use super::keys::Keys;
use crate::error::{Error, StartError};
use crate::text::WindowedTokenizer;

pub struct Pooling {
    /// Their results are joined.
    modes: Vec<Mode>,
    pub includes_prompt: bool,
    /// How many of the first tokens are left out.
    skipped: usize,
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

impl Pooling {
    pub fn mean(major: Major) -> Self {
        Self { modes: vec![Mode::Mean], includes_prompt: true, skipped: 0, major }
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
        Ok(Self { modes, includes_prompt, skipped: 0, major })
    }

    /// Leaves out as many tokens as the prompt has alone, less the special token that ends it.
    pub fn skip(&mut self, prompt: &str, text: &WindowedTokenizer) -> Result<(), Error> {
        let (before, after) = text.frame(true);
        let last = usize::from(self.major == Major::Four || !after.is_empty());
        self.skipped = (before.len() + text.ids(prompt)?.len() + after.len()).saturating_sub(last);
        Ok(())
    }

    pub fn width(&self, of_token: usize) -> usize {
        of_token * self.modes.len()
    }

    /// What to ask of the engine. Pooling one row changes nothing, so it can do the usual kinds.
    pub fn rows(&self, tokens: usize) -> Rows {
        match self.modes[..] {
            _ if self.skipped > 0 => Rows::All,
            [Mode::Mean] => Rows::Mean,
            [Mode::First] => Rows::At(vec![0]),
            [Mode::Last] => Rows::At(vec![tokens.saturating_sub(1)]),
            _ => Rows::All,
        }
    }

    /// `rows` are `width` wide. If all are skipped, the results are sentence-transformers' too.
    pub fn apply(&self, rows: &[f32], width: usize) -> Vec<f32> {
        let positions = self.skipped..rows.len() / width;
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
                    values.zip(self.skipped + 1..).map(|(x, n)| x * n as f32).sum::<f32>() / weights
                }
            }
        };
        let pooled = |&mode| (0..width).map(move |column| pool(mode, column));
        self.modes.iter().flat_map(pooled).collect()
    }
}
