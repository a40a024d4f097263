//! PEFT's adapters, which nothing here applies. Ignoring one would give the base model's answers,
//! so it is refused.

use crate::Repository;
use crate::error::{Error, Result};

const CONFIG: &str = "adapter_config.json";
pub(crate) const MERGE: &str = "merge it into its base with PEFT's merge_and_unload() and save \
                                that to a new folder, or load it in a handler's model_fn";
/// The modules that PEFT puts into a model.
const MODULES: [&str; 6] =
    [".lora_", ".ia3_l", ".base_layer.", ".modules_to_save.", ".token_adapter.", "prompt_encoder."];

pub(crate) fn owns(tensor: &str) -> bool {
    MODULES.iter().any(|module| tensor.contains(module))
}

impl Repository {
    /// Fails if there is an adapter, which transformers would apply, beside its base or alone.
    pub fn refuse_adapter(&self) -> Result<()> {
        if !self.has(CONFIG)? {
            return Ok(());
        }
        let config = self.json(CONFIG).ok().flatten().unwrap_or_default();
        let base = config["base_model_name_or_path"].as_str().filter(|base| !base.is_empty());
        let base = base.map(|base| format!(" for {base:.200}")).unwrap_or_default();
        Err(Error::Model(format!(
            "{} holds a PEFT adapter{base} ({CONFIG}), and adapters are not supported; {MERGE}",
            self.name()
        )))
    }
}
