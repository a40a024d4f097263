//! Certificate authorities of the user's choice, as a proxy that inspects TLS needs.

use std::fs;
use std::path::Path;

use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::sdk_config::SharedHttpClient;
use reqwest::Certificate;

use crate::{Error, Result};

pub struct CaBundle {
    pem: Vec<u8>,
    certificates: Vec<Certificate>,
}

impl CaBundle {
    /// Reads a PEM file, or a folder of them. `origin` is the setting that names it.
    pub fn read(origin: &str, path: &str) -> Result<Self> {
        let unusable = |problem: &dyn std::fmt::Display| {
            Error(format!("{origin} is {path:?}: {problem}; give a file of PEM certificates"))
        };
        let pem = read_all(path.as_ref()).map_err(|error| unusable(&error))?;
        let certificates = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        // Only building a client checks them, and the SDK's would panic on a bad one.
        let trial = reqwest::Client::builder().tls_certs_only(certificates.clone()).build();
        if certificates.is_empty() || trial.is_err() {
            return Err(unusable(&"it holds no certificate, or a damaged one"));
        }
        Ok(Self { pem, certificates })
    }

    pub fn certificates(&self) -> Vec<Certificate> {
        self.certificates.clone()
    }

    /// The client with which the SDK asks STS and SSO for credentials. Like its usual one, it obeys
    /// `HTTPS_PROXY`.
    pub(crate) fn sdk_client(&self) -> Result<SharedHttpClient> {
        let store = TrustStore::empty().with_pem_certificate(self.pem.clone());
        let context = TlsContext::builder().with_trust_store(store).build();
        let context = context.map_err(|cause| Error(format!("cannot set up TLS: {cause}")))?;
        Ok(Builder::new().build_with_connector_fn(move |settings, components| {
            let mut builder = Connector::builder().proxy_config(ProxyConfig::from_env());
            builder.set_connector_settings(settings.cloned());
            builder.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
            let builder = builder.tls_provider(Provider::Rustls(CryptoMode::AwsLc));
            builder.tls_context(context.clone()).build()
        }))
    }
}

fn read_all(path: &Path) -> std::io::Result<Vec<u8>> {
    let Ok(entries) = path.read_dir() else { return fs::read(path) };
    let files: Vec<_> = entries.flatten().flat_map(|entry| fs::read(entry.path())).collect();
    Ok(files.join(&b'\n'))
}
