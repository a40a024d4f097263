//! AWS's credentials, region and addresses, from where its own tools look for them.

use std::collections::HashMap;
use std::path::PathBuf;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use crate::error::{Error, Result};

/// With any of these, the library does not ask the instance for its role.
const SOURCES: [&[&str]; 4] = [
    &["AWS_ACCESS_KEY_ID"],
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
];
const EXPORT: &str = "eval \"$(aws configure export-credentials --format env)\"";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The chosen profile's settings, from both of AWS's files.
fn profile() -> HashMap<String, String> {
    let name = variable("AWS_PROFILE").unwrap_or("default".into());
    let mut settings = HashMap::new();
    for (setting, file) in
        [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
    {
        let usual = || Some(std::env::home_dir()?.join(".aws").join(file));
        let path = variable(setting).map(PathBuf::from).or_else(usual);
        let text = path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let mut chosen = false;
        for line in text.lines().map(str::trim) {
            if let Some(section) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                chosen = section.trim_start_matches("profile ").trim() == name;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| chosen) {
                settings.insert(key.trim().to_lowercase(), value.trim().to_owned());
            }
        }
    }
    settings
}

pub fn region() -> Option<String> {
    let given = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    given.or_else(|| profile().remove("region"))
}

/// The address that replaces a service's own, if there is one.
pub fn address(service: &str) -> Option<String> {
    variable(&format!("AWS_ENDPOINT_URL_{service}")).or_else(|| variable("AWS_ENDPOINT_URL"))
}

/// A builder that knows where the credentials are.
pub fn builder() -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::from_env();
    if let Some(region) = region() {
        builder = builder.with_region(region);
    }
    let has = |source: &&[&str]| source.iter().all(|name| variable(name).is_some());
    if has(&SOURCES[0]) {
        return Ok(builder);
    }
    let mut profile = profile();
    let indirect = ["role_arn", "sso_session", "sso_start_url", "credential_process"];
    let is_indirect = indirect.iter().any(|key| profile.contains_key(*key));
    if profile.contains_key("aws_access_key_id") && !is_indirect {
        for key in ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"] {
            if let (Ok(key), Some(value)) = (key.parse::<Key>(), profile.remove(key)) {
                builder = builder.with_config(key, value);
            }
        }
        return Ok(builder);
    }
    let no_instance =
        variable("AWS_EC2_METADATA_DISABLED").is_some_and(|is| is.eq_ignore_ascii_case("true"));
    let problem = if is_indirect || variable("AWS_PROFILE").is_some() {
        "the AWS profile holds no keys, and roles, SSO and processes in a profile are not supported"
    } else if no_instance && !SOURCES.iter().any(has) {
        "there are no AWS credentials"
    } else {
        return Ok(builder);
    };
    Err(Error::Failed(format!(
        "{problem}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, as `{EXPORT}` does"
    )))
}
