//! SigV4.

use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{Client, Method, RequestBuilder, Url};

use crate::config::credentials_async;
use crate::endpoint::Endpoint;
use crate::{Error, Result};

impl Endpoint {
    /// A signed request, to which `body` is still to be added.
    pub async fn signed(
        &self,
        http: &Client,
        method: Method,
        url: &Url,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<RequestBuilder> {
        let identity = credentials_async().await?.into();
        let cannot =
            |cause: &dyn std::error::Error| Error(format!("cannot sign a request: {cause}"));
        let mut settings = SigningSettings::default();
        // S3 signs a key as it is, empty segments included.
        if self.signing_name == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        let signer = SigningParams::builder().identity(&identity).time(SystemTime::now());
        let signer = signer.name(self.signing_name).region(&self.region);
        let signer = signer.settings(settings).build().map_err(|cause| cannot(&cause))?;
        let payload = SignableBody::Precomputed(hex::encode(digest(&SHA256, body)));
        let headers = headers.iter().copied();
        let signed = SignableRequest::new(method.as_str(), url.as_str(), headers.clone(), payload)
            .and_then(|request| sign(request, &signer.into()))
            .map_err(|cause| cannot(&cause))?;
        let mut request = http.request(method, url.clone());
        for (name, value) in headers.chain(signed.output().headers()) {
            request = request.header(name, value);
        }
        Ok(request)
    }

    /// `path` is empty or begins with `/`, and is percent-encoded.
    pub fn url(&self, path: &str) -> Result<Url> {
        let url = format!("{}{path}", self.address).parse();
        url.map_err(|cause| Error(format!("cannot use AWS_ENDPOINT_URL: {cause}")))
    }
}
