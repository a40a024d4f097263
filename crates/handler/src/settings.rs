//! What the operator chooses about Python.

use std::str::FromStr;
use std::time::Duration;

use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub struct Settings {
    pub python: String,
    /// A name in the model's `code/` or at its root, a path, or `none`.
    pub script: Option<String>,
    /// The toolkit goes on without a script that `SAGEMAKER_PROGRAM` names and the model lacks.
    pub script_is_optional: bool,
    pub trust_remote_code: bool,
    pub fallback: Fallback,
    /// Those that are started at first.
    pub workers: usize,
    /// The memory for more, which hooks on the engine get while requests wait. With 0, none.
    pub spare_bytes: usize,
    /// The requests that one worker holds at once, for hooks on the engine.
    pub concurrency: usize,
    /// How long Python may run for one request without a break.
    pub timeout: Duration,
    /// How long a request may take in all, if there is a limit.
    pub deadline: Option<Duration>,
    pub allow_urls: bool,
    pub allow_paths: bool,
    /// For inputs in formats that have no place for parameters.
    pub parameters: Map<String, Value>,
    /// PyTorch's name for the fallback's precision.
    pub dtype: Option<String>,
    /// Set for the worker, over those of this process.
    pub variables: Vec<(&'static str, String)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            python: "python3".into(),
            script: None,
            script_is_optional: false,
            trust_remote_code: false,
            fallback: Fallback::Auto,
            workers: 1,
            spare_bytes: 0,
            concurrency: 1,
            timeout: Duration::from_secs(3600),
            deadline: None,
            allow_urls: false,
            allow_paths: false,
            parameters: Map::new(),
            dtype: None,
            variables: Vec::new(),
        }
    }
}

/// When a model runs in transformers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Auto,
    Never,
    Always,
}

impl FromStr for Fallback {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "never" => Ok(Self::Never),
            "always" => Ok(Self::Always),
            _ => Err("it takes one of auto, never, always"),
        }
    }
}
