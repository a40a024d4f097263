//! What each operation reads and writes, for the code that treats them all alike.

use crate::{
    Angles, Attention, Convolve, DeltaRule, Embed, Epilogue, Experts, Input, Linear, MatrixId,
    Mean, Multiply, Norm, NormHeads, Op, Program, Rotate, Store, Unfold, Value, VectorId,
};

/// The fields of an operation that name a buffer.
#[derive(Default)]
pub struct Operands<'a> {
    /// The one that it writes comes last.
    pub values: Vec<&'a mut Value>,
    pub matrices: Vec<&'a mut MatrixId>,
    pub vectors: Vec<&'a mut VectorId>,
}

impl Op {
    pub fn operands(&mut self) -> Operands<'_> {
        fn of<'a, const N: usize>(
            values: Vec<&'a mut Value>,
            matrices: Vec<&'a mut MatrixId>,
            vectors: [Option<&'a mut VectorId>; N],
        ) -> Operands<'a> {
            Operands { values, matrices, vectors: vectors.into_iter().flatten().collect() }
        }
        match self {
            Self::Embed(Embed { table, output, index: _, scale: _, add: _ }) => {
                of(vec![output], vec![table], [])
            }
            Self::Input(Input { output }) => of(vec![output], vec![], []),
            Self::Unfold(Unfold { input, output, before: _, add: _ })
            | Self::Mean(Mean { input, output, skipped: _ }) => of(vec![input, output], vec![], []),
            Self::Norm(Norm {
                input,
                scale,
                shift,
                output,
                kind: _,
                epsilon: _,
                gain: _,
                add: _,
            }) => of(vec![input, output], vec![], [Some(scale), shift.as_mut()]),
            Self::Linear(Linear { input, matrix, bias, lora, output, epilogue: _, reduce: _ }) => {
                let working = lora.iter_mut().flat_map(|it| [&mut it.shrunk, &mut it.addend]);
                let values = [input].into_iter().chain(working).chain([output]).collect();
                of(values, vec![matrix], [bias.as_mut()])
            }
            Self::Experts(op) => {
                let Experts {
                    input,
                    logits,
                    up,
                    up_bias,
                    down,
                    down_bias,
                    output,
                    chosen: _,
                    renormalizes: _,
                    epilogue: _,
                } = op;
                of(
                    vec![input, logits, output],
                    vec![up, down],
                    [up_bias.as_mut(), down_bias.as_mut()],
                )
            }
            Self::Multiply(Multiply { by, value }) => of(vec![by, value], vec![], []),
            Self::Angles(Angles { frequencies, extension, output, gain: _ }) => {
                let extended = extension.as_mut().map(|it| &mut it.frequencies);
                of(vec![output], vec![], [Some(frequencies), extended])
            }
            Self::Rotate(Rotate { value, angles, heads: _, size: _, pairs: _ }) => {
                of(vec![angles, value], vec![], [])
            }
            Self::NormHeads(NormHeads {
                value,
                scales,
                kind: _,
                heads: _,
                extent: _,
                epsilon: _,
            }) => of(vec![value], vec![], [Some(scales)]),
            Self::Store(Store { input, column: _, heads: _, memory: _, pool: _, layer: _ }) => {
                of(vec![input], vec![], [])
            }
            Self::Attention(op) => {
                let Attention {
                    query,
                    bias,
                    sinks,
                    output,
                    heads: _,
                    memory: _,
                    layer: _,
                    scale: _,
                    softcap: _,
                    window: _,
                } = op;
                of(vec![query, output], vec![], [bias.vector_mut(), sinks.as_mut()])
            }
            Self::Convolve(Convolve { input, weights, output, taps: _ }) => {
                of(vec![input, output], vec![], [Some(weights)])
            }
            Self::DeltaRule(DeltaRule { input, gates, rates, shifts, output, heads: _ }) => {
                of(vec![input, gates, output], vec![], [Some(rates), Some(shifts)])
            }
        }
    }

    /// The values that it reads or writes. The one that it writes comes last.
    pub fn values(&self) -> Vec<Value> {
        self.clone().operands().values.into_iter().map(|value| *value).collect()
    }

    pub fn matrices(&self) -> Vec<MatrixId> {
        self.clone().operands().matrices.into_iter().map(|matrix| *matrix).collect()
    }

    /// Its cost in weights: each matrix that a row is multiplied by, and the share of that matrix
    /// which one row needs.
    pub fn products(&self, program: &Program) -> Vec<(MatrixId, f64)> {
        let share = |matrix: MatrixId| match self {
            Self::Embed(_) => None,
            Self::Experts(op) => Some(op.chosen as f64 / program.matrix(matrix).experts as f64),
            _ => Some(1.0),
        };
        self.matrices().into_iter().filter_map(|it| Some((it, share(it)?))).collect()
    }

    /// Whether its result depends on nothing but the values of its own row, and that row's adapter.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Norm(_)
            | Self::Linear(_)
            | Self::Experts(_)
            | Self::Multiply(_)
            | Self::Rotate(_)
            | Self::NormHeads(_) => true,
            Self::Embed(_)
            | Self::Input(_)
            | Self::Unfold(_)
            | Self::Mean(_)
            | Self::Angles(_)
            | Self::Store(_)
            | Self::Attention(_)
            | Self::Convolve(_)
            | Self::DeltaRule(_) => false,
        }
    }

    /// Whether it adds a sublayer's result to the residual stream.
    pub fn ends_sublayer(&self) -> bool {
        match self {
            Self::Linear(op) => op.epilogue == Epilogue::Add,
            Self::Norm(op) => op.add,
            Self::Experts(_) => true,
            Self::Embed(_)
            | Self::Input(_)
            | Self::Unfold(_)
            | Self::Mean(_)
            | Self::Multiply(_)
            | Self::Angles(_)
            | Self::Rotate(_)
            | Self::NormHeads(_)
            | Self::Store(_)
            | Self::Attention(_)
            | Self::Convolve(_)
            | Self::DeltaRule(_) => false,
        }
    }
}
