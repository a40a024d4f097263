//! The region, addresses, certificates and credentials, from where AWS's own tools look for them.

use std::error::Error as _;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_types::os_shim_internal::{Env, Fs};
use aws_types::service_config::ServiceConfigKey;
use reqwest::ClientBuilder;
use reqwest::redirect::Policy;
use tokio::sync::{Mutex, OnceCell};

use crate::{CaBundle, Error, RUNTIME, Result, wait};

/// Credentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// The least time between renewals, while the cached credentials still work.
const PAUSE: Duration = Duration::from_secs(30);

static CONFIG: OnceCell<Result<Config>> = OnceCell::const_new();
static CHOSEN_REGION: OnceLock<String> = OnceLock::new();
/// The cached credentials, and when new ones were last asked for.
static CACHED: Mutex<Option<(Credentials, SystemTime)>> = Mutex::const_new(None);

struct Config {
    sdk: SdkConfig,
    ca_bundle: Option<CaBundle>,
    /// The profile's `s3` section may overrule the general setting.
    s3_dual_stack: Option<bool>,
}

async fn config() -> Result<&'static Config> {
    CONFIG.get_or_init(load).await.as_ref().map_err(Error::clone)
}

async fn load() -> Result<Config> {
    // The SDK reads neither of these settings. It reports a broken profile when it is asked for
    // credentials.
    let profile = aws_config::profile::load(&Fs::real(), &Env::real(), &<_>::default(), None).await;
    let setting = |name| profile.as_ref().ok()?.get(name);
    let variable = |name| Some((name, std::env::var(name).ok().filter(|it| !it.is_empty())?));
    let named = variable("AWS_CA_BUNDLE")
        .or_else(|| Some(("the AWS profile's ca_bundle", setting("ca_bundle")?.into())))
        .or_else(|| variable("REQUESTS_CA_BUNDLE"));
    let ca_bundle = named.map(|(origin, path)| CaBundle::read(origin, &path)).transpose()?;
    let s3_dual_stack = setting("s3").unwrap_or_default().lines().find_map(|line| {
        let (name, value) = line.split_once('=')?;
        (name.trim() == "use_dualstack_endpoint").then(|| value.trim().eq_ignore_ascii_case("true"))
    });

    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if let Some(region) = chosen_region() {
        loader = loader.region(Region::new(region));
    }
    if let Some(ca_bundle) = &ca_bundle {
        loader = loader.http_client(ca_bundle.sdk_client()?);
    }
    Ok(Config { sdk: loader.load().await, ca_bundle, s3_dual_stack })
}

/// The start of a client for AWS. If a CA bundle is named, it trusts that alone, as botocore does.
pub fn http() -> Result<ClientBuilder> {
    let builder = reqwest::Client::builder().redirect(Policy::none());
    Ok(match &wait(config())?.ca_bundle {
        Some(bundle) => builder.tls_certs_only(bundle.certificates()),
        None => builder,
    })
}

/// Overrules the region that AWS's tools would use. It counts only before this crate's first call.
pub fn choose_region(region: &str) {
    CHOSEN_REGION.get_or_init(|| region.into());
}

pub fn chosen_region() -> Option<&'static str> {
    CHOSEN_REGION.get().map(String::as_str)
}

/// The region, if none was chosen from `AWS_REGION`, `AWS_DEFAULT_REGION`, the profile or the instance.
pub fn region() -> Result<Option<String>> {
    let region = wait(config())?.sdk.region().map(ToString::to_string);
    match region.filter(|region| !region.is_empty()) {
        // It becomes part of a host's name.
        Some(region) if !region.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-') => {
            Err(Error(format!("the AWS region is {region:?}, not one such as us-east-1")))
        }
        region => Ok(region),
    }
}

/// The region, for a service that has no default one.
pub fn required_region() -> Result<String> {
    region()?.ok_or_else(|| Error("there is no AWS region; set AWS_REGION, or AWS_PROFILE".into()))
}

/// Whether `AWS_USE_FIPS_ENDPOINT` or the profile asks for FIPS endpoints.
pub fn uses_fips() -> Result<bool> {
    Ok(wait(config())?.sdk.use_fips() == Some(true))
}

/// Whether `AWS_USE_DUALSTACK_ENDPOINT` or the profile asks for endpoints that have IPv6.
pub fn uses_dual_stack(for_s3: bool) -> Result<bool> {
    let config = wait(config())?;
    Ok(config.s3_dual_stack.filter(|_| for_s3).or(config.sdk.use_dual_stack()) == Some(true))
}

/// How often a call may be repeated: one less than `AWS_MAX_ATTEMPTS`, or than `usual_attempts`.
pub fn max_retries(usual_attempts: usize) -> usize {
    let attempts = std::env::var("AWS_MAX_ATTEMPTS").ok().and_then(|count| count.parse().ok());
    attempts.unwrap_or(usual_attempts).saturating_sub(1)
}

/// The address that replaces a service's own, if there is one. `service` is as it stands in
/// `AWS_ENDPOINT_URL_SERVICE`: `S3`, `SAGEMAKER`, `SAGEMAKER_RUNTIME`.
pub fn address(service: &str) -> Option<String> {
    let config = &wait(config()).ok()?.sdk;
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
    let chain = config().await?.sdk.credentials_provider().expect("the default has a chain");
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
