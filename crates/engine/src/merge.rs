//! An adapter's changes to the tensors of a program, made as they are read.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use ir::{Matrix, Origin, Program, Tensor};
use store::{Adapter, Error, TensorId, Update, Weights};

/// Matrices are loaded one after another, so only the factors of the last few are kept.
const KEPT_FACTORS: usize = 4;

/// An adapter over its base.
pub struct Merge {
    pub adapter: Adapter,
    /// The first names of the tensors that are stored as `[inputs, outputs]`.
    transposed: HashSet<String>,
    recent: Mutex<VecDeque<(TensorId, Arc<Factors>)>>,
}

/// All that an adapter does to one tensor, in the order that it applies.
#[derive(Default)]
pub struct Change<'a> {
    pub replacement: Option<TensorId>,
    pub tokens: Option<&'a (TensorId, Vec<usize>)>,
    /// A vector to add, and its factor.
    pub bias: Option<(TensorId, f32)>,
    pub update: Option<Update>,
    is_transposed: bool,
}

impl Change<'_> {
    pub fn is_any(&self) -> bool {
        self.replacement.is_some() || self.tokens.is_some() || self.update.is_some()
    }
}

/// An update in the shape of its tensor, which gains `left × right`.
struct Factors {
    rank: usize,
    /// `[rows, rank]`
    left: Vec<f32>,
    /// `[rank, columns]`
    right: Vec<f32>,
    /// What DoRA then multiplies each output's weights by. Otherwise empty.
    gains: Vec<f32>,
}

/// Reads a tensor's elements, from an index on.
type Read<'a> = &'a dyn Fn(usize, &mut [f32]) -> Result<(), Error>;

impl Merge {
    pub fn new(adapter: Adapter, program: &Program) -> Self {
        let pieces = program.matrices.iter().flat_map(Matrix::pieces);
        let transposed = pieces.filter(|piece| piece.origin == Origin::Transposed);
        let transposed = transposed.map(|piece| piece.tensor.names[0].clone()).collect();
        Self { adapter, transposed, recent: Mutex::default() }
    }

    pub fn change(&self, base: &Weights, tensor: &Tensor) -> Change<'_> {
        let Adapter { replacements, tokens, biases, updates, .. } = &self.adapter;
        // A name under which the base has another tensor is that of a table which was saved apart.
        let is_stored = |name: &&String| base.contains(std::slice::from_ref(name));
        let stored = tensor.names.iter().find(is_stored);
        let names = tensor.names.iter().filter(|name| !is_stored(name) || Some(*name) == stored);
        let update = tensor.names.iter().find_map(|name| updates.get(name)).copied();
        Change {
            replacement: names.clone().find_map(|name| replacements.get(name)).copied(),
            tokens: names.clone().find_map(|name| tokens.get(name)),
            bias: names.clone().find_map(|name| biases.get(name)).copied(),
            update,
            is_transposed: update.is_some_and(|update| update.is_embedding)
                || self.transposed.contains(&tensor.names[0]),
        }
    }

    /// Fails unless each part of a change has the shape that `tensor` needs.
    pub fn check(&self, change: &Change, tensor: &Tensor) -> Result<(), Error> {
        let shape = |id| self.adapter.weights.shape(id).to_vec();
        let of_update = |it: Update| match change.is_transposed {
            true => vec![it.inputs, it.outputs],
            false => vec![it.outputs, it.inputs],
        };
        let of_tokens = |(rows, tokens): &(TensorId, Vec<usize>)| {
            let least = tokens.iter().max().map_or(0, |last| last.saturating_add(1));
            [&[tensor.shape[0].max(least)], &shape(*rows)[1..]].concat()
        };
        let implied = [
            change.replacement.map(shape),
            change.tokens.map(of_tokens),
            change.bias.map(|(bias, _)| shape(bias)),
            change.update.map(of_update),
        ];
        let Some(other) = implied.into_iter().flatten().find(|it| *it != tensor.shape) else {
            return Ok(());
        };
        Err(self.adapter.error(format!(
            "it is for a {} of shape {other:?}, but the base's has shape {:?}; {OTHER_BASE}",
            spoken(&tensor.names[0]),
            tensor.shape
        )))
    }

    /// The error for a change to a tensor that the program does not have.
    pub fn unused(&self, name: &str) -> Error {
        let fix = match self.adapter.biases.contains_key(name) {
            true => "`lora_bias` needs layers that have biases, so load it in a handler's model_fn",
            false => OTHER_BASE,
        };
        self.adapter.error(format!("it changes {:.200}, which the base lacks; {fix}", spoken(name)))
    }

    /// Reads `tensor` as `change`, which has been checked, leaves it. `base` reads it as it was.
    pub fn read(
        &self,
        change: &Change,
        tensor: &Tensor,
        base: Read,
        start: usize,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let weights = &self.adapter.weights;
        let columns = tensor.shape[tensor.shape.len() - 1];
        let before_update = |start, out: &mut [f32]| {
            match change.replacement {
                Some(replacement) => weights.read(replacement, start, out)?,
                None => base(start, out)?,
            }
            let Some((rows, tokens)) = change.tokens else { return Ok(()) };
            for (row, column, out) in by_row(start, columns, out) {
                if let Some(index) = tokens.iter().rposition(|&token| token == row) {
                    weights.read(*rows, index * columns + column, out)?;
                }
            }
            Ok(())
        };
        before_update(start, out)?;
        if let Some((bias, factor)) = change.bias {
            add_times(out, factor, &self.adapter.read(bias)?[start..]);
        }
        let Some(update) = change.update else { return Ok(()) };
        let factors = self.factors(update, change.is_transposed, &before_update)?;
        for (row, column, out) in by_row(start, columns, out) {
            factors.add(row, column, out);
            for (value, column) in out.iter_mut().zip(column..).filter(|_| factors.has_gains()) {
                *value *= factors.gains[if change.is_transposed { column } else { row }];
            }
        }
        Ok(())
    }

    fn factors(
        &self,
        update: Update,
        is_transposed: bool,
        read: Read,
    ) -> Result<Arc<Factors>, Error> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, factors)) = recent.iter().find(|(id, _)| *id == update.a) {
            return Ok(Arc::clone(factors));
        }
        recent.truncate(KEPT_FACTORS - 1);
        let factors = Arc::new(Factors::new(&self.adapter, update, is_transposed, read)?);
        recent.push_front((update.a, Arc::clone(&factors)));
        Ok(factors)
    }
}

impl Factors {
    fn new(
        adapter: &Adapter,
        update: Update,
        is_transposed: bool,
        read: Read,
    ) -> Result<Self, Error> {
        let Update { rank, inputs, outputs, scale, .. } = update;
        let a = adapter.read(update.a)?;
        let mut b = adapter.read(update.b)?;
        b.iter_mut().for_each(|value| *value *= scale);
        let (left, right) = match is_transposed {
            true => (transposed(&a, inputs), transposed(&b, rank)),
            false => (b, a),
        };
        let mut factors = Self { rank, left, right, gains: Vec::new() };
        let Some(magnitudes) = update.magnitudes else { return Ok(factors) };

        let mut squares = vec![0.0; outputs];
        let mut values = vec![0.0; factors.right.len() / rank];
        for row in 0..factors.left.len() / rank {
            read(row * values.len(), &mut values)?;
            factors.add(row, 0, &mut values);
            for (column, &value) in values.iter().enumerate() {
                squares[if is_transposed { column } else { row }] += f64::from(value).powi(2);
            }
        }
        let magnitudes = adapter.read(magnitudes)?.into_iter().zip(squares);
        factors.gains = magnitudes.map(|(length, sum)| length / sum.sqrt() as f32).collect();
        Ok(factors)
    }

    fn has_gains(&self) -> bool {
        !self.gains.is_empty()
    }

    /// Adds to the part of a row that starts at `column`.
    fn add(&self, row: usize, column: usize, out: &mut [f32]) {
        let right = self.right.chunks(self.right.len() / self.rank);
        for (&factor, right) in self.left[row * self.rank..].iter().zip(right) {
            add_times(out, factor, &right[column..]);
        }
    }
}

pub const OTHER_BASE: &str = "give the model that it was trained on with --base-model";

/// A tensor's name as its owner knows it.
pub fn spoken(name: &str) -> String {
    name.replace(".adapted.", ".")
}

fn add_times(out: &mut [f32], factor: f32, values: &[f32]) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out += factor * value);
}

fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}

/// Splits the elements from `start` on into rows, each with its number and its first column.
fn by_row(
    start: usize,
    columns: usize,
    out: &mut [f32],
) -> impl Iterator<Item = (usize, usize, &mut [f32])> {
    let (first, rest) = out.split_at_mut(out.len().min(columns - start % columns));
    let rest = rest.chunks_mut(columns).zip(start / columns + 1..).map(|(out, row)| (row, 0, out));
    std::iter::once((start / columns, start % columns, first)).chain(rest)
}
