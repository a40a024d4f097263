//! The names of a checkpoint's tensors, as a program knows them.

use std::collections::BTreeSet;

use super::{Index, list};
use crate::Repository;
use crate::error::{Error, Result};
use crate::packed::outline;
use crate::whole::read_json;

/// What `torch.compile`, FSDP and activation checkpointing put around any module.
const WRAPPERS: [&str; 3] = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
/// What `DataParallel` and PEFT put around the whole model, the longer of two alike first.
const PREFIXES: [&str; 3] = ["module.", "base_model.model.", "base_model."];

/// The name that a tensor would have, had the model been unwrapped before it was saved.
pub fn unwrapped(name: &str) -> String {
    let name: String = name.split_inclusive('.').filter(|part| !WRAPPERS.contains(part)).collect();
    let mut rest = name.as_str();
    while let Some(inner) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = inner;
    }
    rest.into()
}

impl Repository {
    /// The names of its tensors, unwrapped. For a Hub model, this downloads no tensor.
    pub fn tensor_names(&self) -> Result<BTreeSet<String>> {
        let files = self.weight_files()?;
        let lacks = |name| self.lacks(name);
        let mut names = Vec::new();
        match (self.commit(), &files.index) {
            (Some(_), Some(index)) => {
                let path = self.file(index)?.ok_or_else(|| lacks(index))?;
                names.extend(read_json::<Index>(&path)?.weight_map.into_keys());
            }
            (Some(_), None) => {
                let name = &files.shards[0];
                let folder = outline::folder()?;
                let (bytes, stream) = self.stream(name)?.ok_or_else(|| lacks(name))?;
                let path = folder.path().join(name.replace('/', "-"));
                let failed = |problem| Error::Model(format!("cannot read {name}: {problem}"));
                std::fs::File::create(&path)
                    .and_then(|file| outline::write(stream, bytes, &file))
                    .map_err(|error| failed(error.to_string()))?;
                let listed = list(&path).map_err(|error| failed(error.to_string()))?;
                names.extend(listed.1.into_iter().map(|tensor| tensor.name));
            }
            (None, _) => {
                for name in &files.shards {
                    let path = self.file(name)?.ok_or_else(|| lacks(name))?;
                    names.extend(list(&path)?.1.into_iter().map(|tensor| tensor.name));
                }
            }
        }
        Ok(names.iter().map(|name| unwrapped(name)).collect())
    }
}
