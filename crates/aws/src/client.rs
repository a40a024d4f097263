//! Addresses and signs requests to the services that we call without a library.

use std::time::SystemTime;

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{RequestBuilder, Url};

use crate::config::{address, credentials, credentials_async, domain};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Service {
    /// The service's name in variables such as `AWS_ENDPOINT_URL_SAGEMAKER`.
    id: &'static str,
    /// What comes before the region in its host's name.
    host: &'static str,
    signing_name: &'static str,
}

impl Service {
    pub const SAGEMAKER: Self =
        Self { id: "SAGEMAKER", host: "api.sagemaker", signing_name: "sagemaker" };
    pub const SAGEMAKER_RUNTIME: Self =
        Self { id: "SAGEMAKER_RUNTIME", host: "runtime.sagemaker", signing_name: "sagemaker" };
    pub const LOGS: Self = Self { id: "CLOUDWATCH_LOGS", host: "logs", signing_name: "logs" };

    /// Whether a variable or the profile gives an address in place of AWS's.
    pub fn has_custom_address(self) -> bool {
        address(self.id).is_some()
    }

    fn usual_address(self, region: &str) -> String {
        format!("https://{}.{region}.{}", self.host, domain(region))
    }
}

/// One path of one service, in one region.
pub struct Client {
    http: reqwest::Client,
    service: Service,
    region: String,
    url: Url,
}

impl Client {
    /// Finds credentials, without sending the service a request. `path` begins with `/`.
    pub fn new(http: reqwest::Client, service: Service, region: &str, path: &str) -> Result<Self> {
        let base = address(service.id).unwrap_or_else(|| service.usual_address(region));
        let url = format!("{}{path}", base.trim_end_matches('/')).parse();
        let url = url.map_err(|cause| Error(format!("cannot use AWS_ENDPOINT_URL: {cause}")))?;
        credentials()?;
        Ok(Self { http, service, region: region.into(), url })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// A request signed with SigV4, ready to be sent.
    pub async fn post(&self, headers: &[(&str, &str)], body: String) -> Result<RequestBuilder> {
        let identity = credentials_async().await?.into();
        let cannot =
            |cause: &dyn std::error::Error| Error(format!("cannot sign a request: {cause}"));
        let signer = SigningParams::builder().identity(&identity).time(SystemTime::now());
        let signer = signer.name(self.service.signing_name).region(&self.region);
        let signer = signer.settings(SigningSettings::default()).build().map_err(|e| cannot(&e))?;
        let payload = SignableBody::Bytes(body.as_bytes());
        let signed =
            SignableRequest::new("POST", self.url.as_str(), headers.iter().copied(), payload)
                .and_then(|request| sign(request, &signer.into()))
                .map_err(|cause| cannot(&cause))?;
        let mut request = self.http.post(self.url.clone());
        for (name, value) in headers.iter().copied().chain(signed.output().headers()) {
            request = request.header(name, value);
        }
        Ok(request.body(body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected addresses are botocore's.
    #[test]
    fn each_service_has_its_address_in_each_partition() {
        for (service, region, host) in [
            (Service::SAGEMAKER, "us-east-1", "api.sagemaker.us-east-1.amazonaws.com"),
            (Service::LOGS, "us-gov-west-1", "logs.us-gov-west-1.amazonaws.com"),
            (
                Service::SAGEMAKER_RUNTIME,
                "cn-north-1",
                "runtime.sagemaker.cn-north-1.amazonaws.com.cn",
            ),
        ] {
            assert_eq!(service.usual_address(region), format!("https://{host}"));
        }
    }
}
