//! Weight tying: which of a model's embeddings and its LM head are one matrix.

use ir::MatrixId;

use crate::Major;
use crate::builder::Builder;
use crate::config::Config;
use crate::module::Module;

/// The embeddings of each stack and the head, each of which has a vector for every token.
pub struct Vocabulary<'a> {
    config: &'a Config<'a>,
    shape: [usize; 2],
    is_tied: bool,
    /// Every module that may hold the table that they share, the usual one first.
    shared: Module,
}

impl<'a> Vocabulary<'a> {
    /// `shape` is tokens by width. `embeddings` lists every place that they may be saved.
    pub fn new(
        config: &'a Config<'a>,
        shape: [usize; 2],
        is_tied: bool,
        embeddings: Module,
        head: &Module,
    ) -> Self {
        let shared = if is_tied { embeddings.or(head) } else { embeddings };
        Self { config, shape, is_tied, shared }
    }

    /// The input embeddings, which tied tables share.
    pub fn embeddings(&self, net: &mut Builder) -> MatrixId {
        self.table(net, self.shared.clone())
    }

    /// The embeddings of one stack, which may have been saved under `own`.
    pub fn of_stack(&self, net: &mut Builder, own: &Module) -> MatrixId {
        match self.is_tied && !self.is_saved_apart(own) {
            true => self.embeddings(net),
            false => self.apart(net, own),
        }
    }

    pub fn head(&self, net: &mut Builder, own: &Module) -> MatrixId {
        if self.is_tied { self.of_stack(net, own) } else { self.table(net, own.clone()) }
    }

    /// A separate matrix for `own`, which is loaded from the shared table if the checkpoint turns
    /// out to lack `own`.
    pub fn apart(&self, net: &mut Builder, own: &Module) -> MatrixId {
        self.table(net, own.clone().or(&self.shared))
    }

    /// Whether `own` is used although it is tied. Where a checkpoint holds both of two tied tables,
    /// transformers 4 keeps one, and 5 keeps both.
    fn is_saved_apart(&self, own: &Module) -> bool {
        let Some(stored) = self.config.tensors() else { return false };
        let first = |module: &Module| {
            let names = module.tensor("weight", &self.shape).names;
            names.into_iter().find(|name| stored.contains(name))
        };
        self.config.saved_by() == Major::Five
            && first(own).is_some_and(|name| Some(name) != first(&self.shared))
    }

    fn table(&self, net: &mut Builder, module: Module) -> MatrixId {
        net.table(module, self.shape[0], self.shape[1])
    }
}

/// The embeddings and the head of a decoder-only model.
pub fn embeddings_and_head(
    net: &mut Builder,
    config: &Config,
    embeddings: Module,
    shape: [usize; 2],
    is_tied: bool,
) -> (MatrixId, MatrixId) {
    let head = Module::top().at("lm_head");
    let vocabulary = Vocabulary::new(config, shape, is_tied, embeddings, &head);
    (vocabulary.embeddings(net), vocabulary.head(net, &head))
}
