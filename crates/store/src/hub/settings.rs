//! The environment variables that Python's Hub client reads, with its order of precedence.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

use crate::Source;
use crate::error::{Error, Result};

pub struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    /// Where archives are unpacked.
    pub unpack_root: PathBuf,
    /// The variable that names further certificate authorities, and its value.
    pub ca_bundle: Option<(&'static str, String)>,
    pub offline: bool,
    pub progress_bars: bool,
    /// The longest wait for a file's description.
    pub head_timeout: Duration,
    /// The longest silence during a download.
    pub read_timeout: Duration,
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Settings {
    pub fn new(source: &Source, variables: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(variables);
        let token = source.token.as_deref().and_then(non_blank);
        Ok(Self {
            endpoint: variables.endpoint()?,
            token: token.or_else(|| variables.token()),
            cache: source.cache.clone().unwrap_or_else(|| variables.cache()),
            unpack_root: source.cache.clone().unwrap_or_else(|| variables.home()).join("plimsoll"),
            ca_bundle: ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
                .into_iter()
                .find_map(|name| Some((name, variables.get(name)?))),
            offline: source.offline
                || variables.is_on("HF_HUB_OFFLINE")
                || variables.is_on("TRANSFORMERS_OFFLINE"),
            progress_bars: !variables.is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            head_timeout: variables.seconds("HF_HUB_ETAG_TIMEOUT", 10)?,
            read_timeout: variables.seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)?,
        })
    }
}

fn non_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        non_blank(&self.0(name)?)
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
    }

    fn seconds(&self, name: &str, default: u64) -> Result<Duration> {
        let Some(value) = self.get(name) else { return Ok(Duration::from_secs(default)) };
        match value.parse::<u32>() {
            Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds.into())),
            _ => Err(Error::Model(format!("{name} is {value:?}; give whole seconds, at least 1"))),
        }
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.get(name)?;
        Some(
            value.strip_prefix("~/").map_or_else(|| (&value).into(), |rest| self.user().join(rest)),
        )
    }

    fn user(&self) -> PathBuf {
        let home = self.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        home.unwrap_or_else(std::env::temp_dir)
    }

    fn home(&self) -> PathBuf {
        self.path("HF_HOME").unwrap_or_else(|| {
            let caches = self.path("XDG_CACHE_HOME").unwrap_or_else(|| self.user().join(".cache"));
            caches.join("huggingface")
        })
    }

    fn cache(&self) -> PathBuf {
        let names = ["TRANSFORMERS_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"];
        let cache = names.iter().find_map(|name| self.path(name));
        cache.unwrap_or_else(|| self.home().join("hub"))
    }

    fn token(&self) -> Option<String> {
        if self.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return None;
        }
        self.get("HF_TOKEN").or_else(|| self.get("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            let path = self.path("HF_TOKEN_PATH").unwrap_or_else(|| self.home().join("token"));
            non_blank(&std::fs::read_to_string(path).ok()?)
        })
    }

    fn endpoint(&self) -> Result<Url> {
        let endpoint = self.get("HF_ENDPOINT");
        // The value is not echoed, since it may hold a password.
        Url::parse(endpoint.as_deref().unwrap_or("https://huggingface.co"))
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| Error::Model("HF_ENDPOINT must be an http:// or https:// URL".into()))
    }
}
