//! The region, addresses and credentials, from where AWS's own tools look for them.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_types::service_config::ServiceConfigKey;
use tokio::sync::{Mutex, OnceCell};

use crate::{Error, RUNTIME, Result, wait};

/// Credentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// The least time between renewals, while the cached credentials still work.
const PAUSE: Duration = Duration::from_secs(30);

static CONFIG: OnceCell<SdkConfig> = OnceCell::const_new();
/// The cached credentials, and when new ones were last asked for.
static CACHED: Mutex<Option<(Credentials, SystemTime)>> = Mutex::const_new(None);

async fn config() -> &'static SdkConfig {
    CONFIG.get_or_init(|| aws_config::load_defaults(BehaviorVersion::latest())).await
}

/// The region, from `AWS_REGION`, `AWS_DEFAULT_REGION`, the profile or the instance.
pub fn region() -> Option<String> {
    wait(config()).region().map(ToString::to_string).filter(|region| !region.is_empty())
}

/// The region, for a service that has no default one. It is safe as part of a host's name.
pub fn required_region() -> Result<String> {
    let missing = || Error("there is no AWS region; set AWS_REGION, or AWS_PROFILE".into());
    let region = region().ok_or_else(missing)?;
    if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(Error(format!("the AWS region is {region:?}, not one such as us-east-1")));
    }
    Ok(region)
}

/// The domain below which a region's services are.
pub fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

/// How often a call may be repeated: one less than `AWS_MAX_ATTEMPTS`, or than `usual_attempts`.
pub fn max_retries(usual_attempts: usize) -> usize {
    let attempts = std::env::var("AWS_MAX_ATTEMPTS").ok().and_then(|count| count.parse().ok());
    attempts.unwrap_or(usual_attempts).saturating_sub(1)
}

/// The address that replaces a service's own, if there is one. `service` is as it stands in
/// `AWS_ENDPOINT_URL_SERVICE`: `S3`, `SAGEMAKER`, `SAGEMAKER_RUNTIME`.
pub fn address(service: &str) -> Option<String> {
    let config = wait(config());
    let key = ServiceConfigKey::builder().service_id(service);
    let key = key.env("AWS_ENDPOINT_URL").profile("endpoint_url").build().ok()?;
    let own = config.service_config().and_then(|services| services.load_config(key));
    own.or_else(|| config.endpoint_url().map(String::from)).filter(|url| !url.is_empty())
}

/// Credentials from AWS's standard chain. They are cached and renewed, so ask again for each
/// request.
pub fn credentials() -> Result<Credentials> {
    wait(current())
}

/// As [`credentials`], for a task of any runtime.
pub async fn credentials_async() -> Result<Credentials> {
    RUNTIME.spawn(current()).await.map_err(|cause| Error(cause.to_string()))?
}

async fn current() -> Result<Credentials> {
    let mut cached = CACHED.lock().await;
    let now = SystemTime::now();
    let last = |credentials: &Credentials, time| credentials.expiry().is_none_or(|end| time < end);
    let working = cached.take().filter(|(credentials, _)| last(credentials, now));
    let (credentials, asked) = match working {
        Some((old, asked)) if last(&old, now + MARGIN) || now < asked + PAUSE => (old, asked),
        Some((old, _)) => (fetch().await.unwrap_or(old), now),
        None => (fetch().await?, now),
    };
    *cached = Some((credentials.clone(), asked));
    Ok(credentials)
}

async fn fetch() -> Result<Credentials> {
    let chain = config().await.credentials_provider().expect("the default has a chain");
    chain.provide_credentials().await.map_err(|error| {
        Error(match error {
            CredentialsError::CredentialsNotLoaded(_) => "there are no AWS credentials; set \
                AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                .into(),
            _ => {
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                let mut causes: Vec<_> = causes.map(ToString::to_string).collect();
                causes.dedup();
                let causes = if causes.is_empty() { error.to_string() } else { causes.join(": ") };
                format!("cannot get AWS credentials: {causes}")
            }
        })
    })
}
