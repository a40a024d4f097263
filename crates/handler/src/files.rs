//! A model's files, as Python needs them: all in one folder.

use std::path::{Path, PathBuf};

use serde_json::Value;
use store::{Depth, Repository, Source};

use crate::Settings;

/// Weights for other frameworks, which a Hub model often holds beside PyTorch's.
const OTHER_WEIGHTS: &[&str] = &[".h5", ".msgpack", ".ot", ".tflite", ".gguf", ".mlmodel"];
/// Exports for other runtimes, which only a script could want.
const EXPORTS: &[&str] = &["onnx", "openvino", "coreml", "original/"];
/// What Python could import or install.
const CODE: &[&str] = &[".py", ".pyc", ".so", ".whl", ".egg", "requirements.txt"];

const WEIGHTS: &[&str] = &[".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx"];
const SETTINGS: &[&str] = &[".json", ".jinja", ".model", ".spm", "merges.txt", "vocab.txt"];

/// It may have no `config.json`, and a script or diffusers still load it.
pub struct Files(pub Repository);

impl Files {
    pub fn open(source: &Source) -> Result<Self, store::Error> {
        Repository::open_to(Depth::Whole, source).map(Self)
    }

    /// Fails if there is no `config.json`.
    pub fn repository(&self) -> Result<&Repository, store::Error> {
        self.0.require_config().map(|()| &self.0)
    }

    pub fn name(&self) -> String {
        self.0.name().to_owned()
    }

    /// Only a Hub download has one.
    pub fn commit(&self) -> Option<&str> {
        self.0.commit()
    }

    /// Null if there is none.
    pub fn config(&self) -> &Value {
        self.0.config()
    }

    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>, store::Error> {
        self.0.file(name)
    }

    /// For a Hub model, it holds only what has been downloaded. It is absolute, since a script's
    /// worker changes its working folder.
    pub(crate) fn folder(&self) -> PathBuf {
        folder_of(&self.0.parts().map_or(self.0.clone(), |(own, _)| own))
    }

    /// Every file of a Hub model, but for further copies of its weights and untrusted code. A script
    /// that wants an adapter's base fetches that itself.
    pub fn download(&self, for_script: bool, settings: &Settings) -> Result<(), store::Error> {
        if let Some((_, base)) = self.0.parts().filter(|_| !for_script) {
            Self(base.clone()).download(false, settings)?;
        }
        let names = self.0.files_to_download()?;
        let allowed = names.iter().filter(|name| settings.trust_remote_code || !is_code(name));
        let mut wanted = allowed.filter(|name| is_wanted(name, &names, for_script));
        wanted.try_for_each(|name| self.file(name).map(drop))
    }

    /// What Python is likely to load: all but the code, and further copies of the weights.
    pub fn weights(&self) -> Result<Vec<PathBuf>, store::Error> {
        let names = self.0.names()?;
        let is_data = |name: &&String| !name.starts_with("code/") && is_wanted(name, &names, false);
        names.iter().filter(is_data).filter_map(|name| self.file(name).transpose()).collect()
    }

    /// Each file with its name, unless the model is on the Hub.
    pub(crate) fn local(&self) -> Result<Vec<(String, PathBuf)>, store::Error> {
        let Some(folder) = self.0.folder() else { return Ok(Vec::new()) };
        let names = store::files_below(folder)?;
        Ok(names.into_iter().map(|name| (name.clone(), folder.join(name))).collect())
    }

    /// The weights and settings that transformers may load, unless the model is on the Hub.
    pub fn loadable(&self) -> Result<Vec<PathBuf>, store::Error> {
        let files = self.local()?.into_iter().filter(|(name, _)| is_loadable(name));
        Ok(files.map(|(_, path)| path).filter(|path| path.is_file()).collect())
    }

    pub fn weight_bytes(&self) -> Result<usize, store::Error> {
        let sizes = self.weights()?.into_iter().filter_map(|path| path.metadata().ok());
        Ok(sizes.map(|file| file.len() as usize).sum())
    }
}

pub(crate) fn folder_of(repository: &Repository) -> PathBuf {
    let of_file = |name| {
        let file = repository.transformer().file(name).ok()??;
        Some(file.ancestors().nth(1 + repository.subfolder().matches('/').count())?.to_owned())
    };
    let downloaded = || ["config.json", "adapter_config.json"].into_iter().find_map(of_file);
    let folder = repository.folder().map(Path::to_owned).or_else(downloaded).unwrap_or_default();
    std::path::absolute(&folder).unwrap_or(folder)
}

pub(crate) fn is_weights(name: &str) -> bool {
    is_settled(name, WEIGHTS)
}

pub(crate) fn is_loadable(name: &str) -> bool {
    is_weights(name) || is_settled(name, SETTINGS)
}

/// Whether it has one of `endings`, and lies outside the folders that a trainer keeps replacing.
fn is_settled(name: &str, endings: &[&str]) -> bool {
    !name.starts_with("checkpoint-") && endings.iter().any(|ending| name.ends_with(ending))
}

fn is_code(name: &str) -> bool {
    CODE.iter().any(|ending| name.ends_with(ending))
}

fn is_wanted(name: &str, all: &[String], for_script: bool) -> bool {
    let is_pickle = |name: &str| name.contains("pytorch_model") && name.contains(".bin");
    let has_safetensors =
        all.iter().any(|name| name.ends_with(".safetensors") && !name.starts_with("adapter_"));
    let has_weights = has_safetensors || all.iter().any(|name| is_pickle(name));
    let is_copy = OTHER_WEIGHTS.iter().any(|ending| name.ends_with(ending))
        || (has_safetensors && is_pickle(name) && !name.contains('/'))
        || (!for_script && EXPORTS.iter().any(|export| name.contains(export)));
    !(has_weights && is_copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_downloaded_in_one_format() {
        let wanted = |all: &str, for_script| {
            let all: Vec<_> = all.split(' ').map(String::from).collect();
            let wanted = all.iter().filter(|name| is_wanted(name, &all, for_script));
            wanted.cloned().collect::<Vec<_>>().join(" ")
        };
        let all = "a.json model.safetensors pytorch_model.bin tf_model.h5 onnx/model.onnx";
        assert_eq!(wanted(all, false), "a.json model.safetensors");
        assert_eq!(wanted(all, true), "a.json model.safetensors onnx/model.onnx");
        assert_eq!(wanted("pytorch_model.bin tf_model.h5", false), "pytorch_model.bin");
        assert_eq!(wanted("tf_model.h5", false), "tf_model.h5");
    }
}
