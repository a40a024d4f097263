//! What holds a model's weights.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Runner {
    Engine,
    /// The handler script, with its `model_fn` or its `EndpointHandler`.
    Script,
    Fallback {
        task: String,
        /// Why the engine does not serve the model, as a clause to follow "because".
        why: String,
    },
}
