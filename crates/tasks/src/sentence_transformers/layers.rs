//! The modules that come after pooling, each of which takes one vector to another.

use std::f32::consts::SQRT_2;

use store::{Checkpoint, Repository, Weights};

use super::keys::Keys;
use crate::error::StartError;
use crate::math::{dot, normalize, sigmoid, softmax};

/// These layers run in the front, so they must be small: the largest published have 3 million.
const MAX_DENSE_WEIGHTS: usize = 1 << 23;
/// PyTorch's default, which sentence-transformers' `LayerNorm` keeps.
const EPSILON: f32 = 1e-5;

pub type Activation = fn(&mut [f32]);

/// The function that a class of `torch.nn` computes when it is given no arguments.
pub fn activation(class: &str) -> Option<Activation> {
    fn each(vector: &mut [f32], function: fn(f32) -> f32) {
        vector.iter_mut().for_each(|x| *x = function(*x));
    }
    Some(match class.strip_prefix("torch.")?.rsplit('.').next()? {
        "Identity" => |_| (),
        "Sigmoid" => sigmoid,
        "Softmax" => softmax,
        "Tanh" => |it| each(it, f32::tanh),
        "ReLU" => |it| each(it, |x| x.max(0.0)),
        "LeakyReLU" => |it| each(it, |x| x.max(0.01 * x)),
        "GELU" => |it| each(it, |x| x * (1.0 + libm::erff(x / SQRT_2)) / 2.0),
        "SiLU" => |it| each(it, |x| x / (1.0 + (-x).exp())),
        _ => return None,
    })
}

pub enum Layer {
    Dense { weights: Vec<f32>, bias: Vec<f32>, activation: Activation, residual: Residual },
    Norm { scale: Vec<f32>, bias: Vec<f32> },
    Normalize,
    Activation(Activation),
}

/// What a dense layer adds to its output.
pub enum Residual {
    None,
    Input,
    /// The input times these weights, since the two differ in width.
    Projected(Vec<f32>),
}

impl Layer {
    /// It keeps the order of numbers, so it can come after their maximum.
    pub const SPLADE: Self =
        Self::Activation(|logits| logits.iter_mut().for_each(|x| *x = x.max(0.0).ln_1p()));

    pub fn tanh(weights: Vec<f32>, bias: Vec<f32>) -> Self {
        let activation = |vector: &mut [f32]| vector.iter_mut().for_each(|x| *x = x.tanh());
        Self::Dense { weights, bias, activation, residual: Residual::None }
    }

    pub fn dense(repository: &Repository, folder: &str, width: usize) -> Result<Self, StartError> {
        let mut keys = Keys::of_module(repository, folder)?;
        check_names(&mut keys)?;
        let class = keys.take("activation_function")?.unwrap_or(String::from("torch.nn.Tanh"));
        let activation =
            activation(&class).ok_or_else(|| keys.lacks("activation_function", &class.into()))?;
        let outputs = keys.count("out_features")?.unwrap_or(0);
        if !(1..=MAX_DENSE_WEIGHTS).contains(&outputs.saturating_mul(width)) {
            let what = format!("{outputs} by {width} weights, not 1 to {MAX_DENSE_WEIGHTS}");
            return Err(super::keys::lacking(&format!("{folder}config.json"), what));
        }
        let mut tensors = Tensors::open(repository, folder)?;
        let weights = tensors.take("linear.weight", &[outputs, width])?;
        let bias = match keys.take("bias")? {
            Some(false) => vec![0.0; outputs],
            _ => tensors.take("linear.bias", &[outputs])?,
        };
        let residual = match keys.take("use_residual")? {
            None | Some(false) => Residual::None,
            _ if outputs == width => Residual::Input,
            _ => Residual::Projected(tensors.take("residual.weight", &[outputs, width])?),
        };
        keys.report_rest(&["in_features"]);
        tensors.report_rest(repository, folder);
        Ok(Self::Dense { weights, bias, activation, residual })
    }

    pub fn norm(repository: &Repository, folder: &str, width: usize) -> Result<Self, StartError> {
        Keys::of_module(repository, folder)?.report_rest(&["dimension"]);
        let mut tensors = Tensors::open(repository, folder)?;
        let scale = tensors.take("norm.weight", &[width])?;
        let bias = tensors.take("norm.bias", &[width])?;
        tensors.report_rest(repository, folder);
        Ok(Self::Norm { scale, bias })
    }

    /// Older versions save no file for this module, and at the root `config.json` is the model's.
    pub fn normalize(repository: &Repository, folder: &str) -> Result<Self, StartError> {
        if !folder.is_empty() {
            let mut keys = Keys::read(repository, format!("{folder}config.json"))?;
            check_names(&mut keys)?;
            keys.report_rest(&[]);
        }
        Ok(Self::Normalize)
    }

    pub fn width(&self, of_input: usize) -> usize {
        if let Self::Dense { bias, .. } = self { bias.len() } else { of_input }
    }

    pub fn apply(&self, mut vector: Vec<f32>) -> Vec<f32> {
        match self {
            Self::Normalize => normalize(&mut vector),
            Self::Activation(activation) => activation(&mut vector),
            Self::Norm { scale, bias } => {
                let count = vector.len() as f32;
                let mean = vector.iter().sum::<f32>() / count;
                vector.iter_mut().for_each(|x| *x -= mean);
                let deviation = (dot(&vector, &vector) / count + EPSILON).sqrt();
                vector.iter_mut().zip(scale).for_each(|(x, scale)| *x *= scale / deviation);
                add(&mut vector, bias);
            }
            Self::Dense { weights, bias, activation, residual } => {
                let mut output = multiply(weights, &vector);
                add(&mut output, bias);
                activation(&mut output);
                match residual {
                    Residual::None => {}
                    Residual::Input => add(&mut output, &vector),
                    Residual::Projected(weights) => add(&mut output, &multiply(weights, &vector)),
                }
                return output;
            }
        }
        vector
    }
}

fn multiply(matrix: &[f32], vector: &[f32]) -> Vec<f32> {
    matrix.chunks(vector.len()).map(|row| dot(row, vector)).collect()
}

fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}

/// A layer may be told to work on the tokens' vectors, or to put its result aside.
fn check_names(keys: &mut Keys) -> Result<(), StartError> {
    let names = ["module_input_name", "module_output_name"];
    names.into_iter().try_for_each(|name| keys.allow(name, &["sentence_embedding".into()]))
}

/// A module's weights, and the names of those that have been read.
struct Tensors {
    stored: Weights,
    taken: Vec<&'static str>,
}

impl Tensors {
    fn open(repository: &Repository, folder: &str) -> Result<Self, StartError> {
        let stored = Checkpoint::of_module(repository, folder.trim_end_matches('/'))?.open()?;
        Ok(Self { stored, taken: Vec::new() })
    }

    fn take(&mut self, name: &'static str, shape: &[usize]) -> Result<Vec<f32>, StartError> {
        self.taken.push(name);
        let tensor = self.stored.find(&[name.into()], shape)?;
        let mut elements = vec![0.0; shape.iter().product()];
        self.stored.read(tensor, 0, &mut elements)?;
        Ok(elements)
    }

    fn report_rest(self, repository: &Repository, folder: &str) {
        let names = self.stored.list().into_iter().map(|tensor| tensor.name);
        repository.account().add_unused(folder, names.filter(|name| !self.taken.contains(name)));
    }
}
