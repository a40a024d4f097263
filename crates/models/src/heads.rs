//! The heads of encoder tasks: those of BERT and its heirs, and those that any decoder can have.

use ir::{Activation, Bias, Memory, Op, Pool, Program, Value, Vector};

use crate::builder::Builder;
use crate::config::Config;
use crate::module::Module;
use crate::tying::Vocabulary;
use crate::{Error, Major, Purpose};

/// An encoder's heads, by the modules that they were saved from.
pub struct EncoderHeads {
    /// The layer that pools a sequence, and the projection to its labels.
    pub pool: (Module, Activation),
    pub labels: Module,
    /// The masked-LM head: a layer, its norm, the output matrix, and the module with its bias.
    pub transform: (Module, Activation),
    pub norm: Module,
    pub output: Module,
    pub output_bias: Module,
}

impl EncoderHeads {
    /// Ends the program at the hidden states `x`.
    pub fn finish(
        self,
        net: Builder,
        x: Value,
        config: &Config,
        purpose: Purpose,
        vocabulary: &Vocabulary,
    ) -> Result<Program, Error> {
        let top = Module::top().biased(true);
        let labels = if purpose.has_labels() { config.labels(2)? } else { 0 };
        Ok(net.finish_with(x, |net, x| match purpose {
            Purpose::Sequences => net.classify(x, self.pool, self.labels.outputs(labels)),
            Purpose::Tokens => net.scores(x, &[top.at("classifier").outputs(labels)]),
            Purpose::Spans => net.scores(x, &[top.at("qa_outputs").outputs(2)]),
            Purpose::Masks | Purpose::Sparse => {
                let [tokens, width] = vocabulary.shape;
                let h = net.activate(x, &[self.transform.0.outputs(width)], self.transform.1);
                let h = net.norm(h, self.norm);
                let matrix = vocabulary.head(net, &self.output);
                let bias = self.output_bias.tensor("bias", &[tokens]);
                net.logits(h, matrix, Some(Vector::Stored(vec![(bias, 0..tokens)])), None)
            }
            _ => x,
        }))
    }
}

/// A checkpoint may hold two biases for its output matrix that differ. Version 5 takes the matrix's
/// own, and 4 that of the head around it.
pub fn output_bias(config: &Config, output: &Module, head: Module) -> Module {
    match config.saved_by() {
        Major::Five => output.clone().or(&head),
        Major::Four => head.or(output),
    }
}

/// Turns a decoder that generates into one for an encoder task.
pub fn of_decoder(
    mut program: Program,
    config: &Config,
    purpose: Purpose,
) -> Result<Program, Error> {
    let is_causal = config.saved_by() == Major::Four || config.flag("is_causal", true)?;
    let is_recurrent = program.is_recurrent();
    // An input is whole in its step, so each layer is done with its keys before the next begins.
    for op in &mut program.decoder.ops {
        match op {
            Op::Store(op) if is_causal => op.layer = 0,
            Op::Attention(op) if is_causal => op.layer = 0,
            Op::Store(op) => (op.layer, op.memory, op.pool) = (0, Memory::Source, Pool::Main),
            Op::Attention(op) if op.window.is_none() && op.bias == Bias::None && !is_recurrent => {
                (op.layer, op.memory) = (0, Memory::Source);
            }
            Op::Attention(op) if op.memory == Memory::Own => {
                return Err(config.lacking("is_causal", "left out, for a model of this kind"));
            }
            _ => {}
        }
    }
    if purpose == Purpose::Verdicts {
        return Ok(program);
    }
    let top = Module::top();
    let projection = match purpose {
        Purpose::Sequences => Some(top.at("score").outputs(config.labels(2)?)),
        Purpose::Tokens => {
            let layer = top.at("score").or(&top.at("classifier"));
            Some(
                layer
                    .biased(config.flag("token_classification_bias", true)?)
                    .outputs(config.labels(2)?),
            )
        }
        Purpose::Spans => Some(top.biased(true).at("qa_outputs").outputs(2)),
        _ => None,
    };
    Ok(Builder::replace_logits(program, projection))
}
