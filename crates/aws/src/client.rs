//! Requests to the services that take a POST.

use reqwest::{Method, RequestBuilder, Url};

use crate::config::credentials;
use crate::endpoint::Endpoint;
use crate::{Result, Service};

/// One path of one service, in one region.
pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
    url: Url,
}

impl Client {
    /// Finds credentials, without sending the service a request. `http` is from [`crate::http`],
    /// and `path` begins with `/`.
    pub fn new(http: reqwest::Client, service: Service, region: &str, path: &str) -> Result<Self> {
        let endpoint = service.endpoint(region)?;
        let url = endpoint.url(path)?;
        credentials()?;
        Ok(Self { http, endpoint, url })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// A signed request, ready to be sent.
    pub async fn post(
        &self,
        headers: &[(&str, &str)],
        body: impl Into<Vec<u8>>,
    ) -> Result<RequestBuilder> {
        let body = body.into();
        let request = self.endpoint.signed(&self.http, Method::POST, &self.url, headers, &body);
        Ok(request.await?.body(body))
    }
}
