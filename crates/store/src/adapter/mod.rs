//! PEFT's LoRA adapters.

pub(crate) mod base;
mod changes;
mod config;

use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempPath;

use crate::error::{Error, Result};
use crate::{Checkpoint, Repository};
pub use changes::{Adapter, Update};
use config::Config;

pub const CONFIG: &str = "adapter_config.json";
/// The names of an adapter's weights, in PEFT's order of preference.
pub const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
pub(crate) const MERGE: &str = "merge it into its base with PEFT's merge_and_unload() and save \
                                that to a new folder, or load it in a handler's model_fn";
/// The modules that PEFT puts into a model.
const MODULES: [&str; 6] =
    [".lora_", ".ia3_l", ".base_layer.", ".modules_to_save.", ".token_adapter.", "prompt_encoder."];

pub(crate) fn owns(tensor: &str) -> bool {
    MODULES.iter().any(|module| tensor.contains(module))
}

/// All that another process needs to open an adapter, and to notice if its weights have changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterFiles {
    /// The text of `adapter_config.json`, since postcard cannot decode a JSON value.
    config: String,
    pub weights: Checkpoint,
}

impl AdapterFiles {
    pub fn path(&self) -> &PathBuf {
        &self.weights.files()[0]
    }

    /// A copy in a temporary file, which lasts as long as the second result.
    pub fn copy(&self) -> Result<(Self, TempPath)> {
        let ending = self.path().file_name().unwrap_or_default();
        let copied = tempfile::Builder::new().prefix("plimsoll-").suffix(ending).tempfile();
        let copied = copied.and_then(|mut copy| {
            std::io::copy(&mut File::open(self.path())?, &mut copy).map(|_| copy.into_temp_path())
        });
        let path = copied.map_err(|error| {
            Error::file(
                self.path(),
                format!("cannot copy it: {error}; set TMPDIR to a writable folder"),
            )
        })?;
        // Reading the original first has a damaged file reported under its own name.
        self.open()?;
        Ok((
            Self {
                config: self.config.clone(),
                weights: Checkpoint::new(vec![path.to_path_buf()])?,
            },
            path,
        ))
    }

    pub fn open(&self) -> Result<Adapter> {
        let json = serde_json::from_str(&self.config).expect("it was written from a value");
        let config = Config::new(json).expect("it was accepted when it was first read");
        Adapter::new(&config, self.weights.open()?, self.path().clone())
    }
}

impl Repository {
    /// The files of the adapter that this is, if it is one. It downloads the adapter's weights.
    pub fn adapter(&self) -> Result<Option<AdapterFiles>> {
        let own = self.holder_of_adapter();
        let Some(path) = own.file(CONFIG)? else { return Ok(None) };
        let json: Value = crate::whole::read_json(&path)?;
        let config = json.to_string();
        Config::new(json).map_err(|problem| Error::file(&path, problem))?;
        for name in WEIGHTS {
            if let Some(file) = own.file(name)? {
                return Ok(Some(AdapterFiles { config, weights: Checkpoint::new(vec![file])? }));
            }
        }
        Err(Error::Model(format!(
            "{} has a PEFT adapter's {CONFIG}, but not its weights ({}); copy them there, or \
             remove that file",
            self.name(),
            WEIGHTS.join(" or ")
        )))
    }
}
