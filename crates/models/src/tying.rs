//! Weight tying: which of a model's embeddings and its LM head are one matrix.

use ir::MatrixId;

use crate::Major;
use crate::builder::Builder;
use crate::config::Config;
use crate::module::Module;

/// The embeddings of each stack and the head, each of which has a vector for every token.
pub struct Vocabulary<'a> {
    config: &'a Config<'a>,
    pub shape: [usize; 2],
    is_tied: bool,
    embeddings: Module,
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
        let shared = if is_tied { embeddings.clone().or(head) } else { embeddings.clone() };
        Self { config, shape, is_tied, embeddings, shared }
    }

    /// The input embeddings of a model that has one stack.
    pub fn embeddings(&self, net: &mut Builder) -> MatrixId {
        self.shared_by(net, &self.embeddings)
    }

    /// The table that is shared, for the module `own`.
    pub fn shared_by(&self, net: &mut Builder, own: &Module) -> MatrixId {
        self.table(net, own, self.shared.clone())
    }

    /// The embeddings of one stack, which may have been saved under `own`.
    pub fn of_stack(&self, net: &mut Builder, own: &Module) -> MatrixId {
        match self.is_tied && !self.is_saved_apart(own) {
            true => self.shared_by(net, own),
            false => self.apart(net, own),
        }
    }

    pub fn head(&self, net: &mut Builder, own: &Module) -> MatrixId {
        if self.is_tied { self.of_stack(net, own) } else { self.alone(net, own) }
    }

    /// A table that is tied to no other.
    pub fn alone(&self, net: &mut Builder, own: &Module) -> MatrixId {
        self.table(net, own, own.clone())
    }

    /// A separate matrix for `own`, which is loaded from the shared table if the checkpoint turns
    /// out to lack `own`.
    pub fn apart(&self, net: &mut Builder, own: &Module) -> MatrixId {
        self.table(net, own, own.clone().or(&self.shared))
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

    /// The table of the module `own`, which is read from `stored`. If an adapter changes that
    /// module, the table has a name of its own, and so is shared with no other.
    fn table(&self, net: &mut Builder, own: &Module, stored: Module) -> MatrixId {
        let adapted = own.at("adapted");
        let names = adapted.tensor("weight", &self.shape).names;
        let is_adapted =
            self.config.tensors().is_some_and(|all| names.iter().any(|it| all.contains(it)));
        let module = if is_adapted { adapted.or(&stored) } else { stored };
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
    let [head, of_neox, beside_images] =
        ["lm_head", "embed_out", "language_model.lm_head"].map(|name| Module::top().at(name));
    let head = head.or(&of_neox).or(&beside_images);
    let vocabulary = Vocabulary::new(config, shape, is_tied, embeddings, &head);
    (vocabulary.embeddings(net), vocabulary.head(net, &head))
}
