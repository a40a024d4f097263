//! Which model a server has, as far as it tells.

use serde_json::{Map, Value, json};

const FINGERPRINT: &str = "the server's fingerprint";
/// The keys of `/info` that bear on answers: in Plimsoll's, TGI's or TEI's.
const INFO_KEYS: [&str; 9] = [
    "/model_id",
    "/model_sha",
    "/model_dtype",
    "/model_type",
    "/model_pipeline_tag",
    "/plan/precision",
    "/task",
    "/dialect",
    "/serving/hooks",
];

/// What a job's progress pins of a server, under names for a message.
#[derive(Clone)]
pub struct Identity(pub Map<String, Value>);

impl Identity {
    /// Of a server that has no `/info`.
    pub fn of_fingerprint(fingerprint: Option<&str>) -> Self {
        Self(Map::from_iter([(FINGERPRINT.into(), json!(fingerprint))]))
    }

    pub fn of_info(info: &Value) -> Self {
        let mut identity = Self::of_fingerprint(info["model_fingerprint"].as_str());
        for key in INFO_KEYS {
            if let Some(value) = info.pointer(key).filter(|value| !value.is_null()) {
                identity.0.insert(format!("the server's {}", &key[1..]), value.clone());
            }
        }
        identity
    }

    pub fn fingerprint(&self) -> Option<&str> {
        self.0.get(FINGERPRINT)?.as_str()
    }

    /// The same, with the fingerprint that came with an answer.
    pub fn with_fingerprint(mut self, fingerprint: Option<&str>) -> Self {
        self.0.extend(Self::of_fingerprint(fingerprint).0);
        self
    }
}
