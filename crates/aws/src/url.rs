use std::fmt;
use std::str::FromStr;

use crate::Error;

/// `s3://BUCKET/KEY`. The key may be empty, or end in `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub bucket: String,
    pub key: String,
}

impl Url {
    /// Whether the URL can only be a prefix, and not one object.
    pub fn is_folder(&self) -> bool {
        self.key.is_empty() || self.key.ends_with('/')
    }

    /// `name` below this folder.
    pub fn join(&self, name: &str) -> Self {
        let slash = if self.is_folder() { "" } else { "/" };
        Self { bucket: self.bucket.clone(), key: format!("{}{slash}{name}", self.key) }
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let address = text.strip_prefix("s3://").unwrap_or_default();
        let (bucket, key) = address.split_once('/').unwrap_or((address, ""));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if bucket.is_empty() || !bucket.bytes().all(is_allowed) {
            return Err(Error(format!("{text:?} does not have the form s3://BUCKET/KEY")));
        }
        Ok(Self { bucket: bucket.into(), key: key.into() })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.key)
    }
}
