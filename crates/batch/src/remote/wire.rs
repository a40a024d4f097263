//! One request to a server or a SageMaker endpoint.

use std::error::Error as _;
use std::time::Duration;

use reqwest::{Client, RequestBuilder, Url};
use wire::sagemaker::{ANY_FINGERPRINT, CUSTOM_ATTRIBUTES, FINGERPRINT_ATTRIBUTE};

use super::reply::{Reply, attributes};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a server's own longest deadline.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3700);
const MAX_ANSWER_BYTES: usize = 16 << 20;
const JSON: &str = "application/json";

pub enum Address {
    /// A bare host stands for its `/invocations`.
    Server { url: Url, api_key: Option<String> },
    /// The name of a SageMaker endpoint.
    Endpoint(String),
}

pub struct Wire {
    client: Client,
    pub url: Url,
    access: Access,
}

enum Access {
    Key(Option<String>),
    Aws(aws::Client),
}

impl Wire {
    pub fn new(address: Address) -> Result<Self> {
        let is_endpoint = matches!(address, Address::Endpoint(_));
        let client = if is_endpoint { aws::http()? } else { Client::builder() };
        let client = client.connect_timeout(CONNECT_TIMEOUT).timeout(ANSWER_TIMEOUT);
        let client = client.redirect(reqwest::redirect::Policy::none()).build();
        let client = client.map_err(|cause| Error::cannot("make", "a client", cause))?;
        let (url, access) = match address {
            Address::Server { mut url, api_key } => {
                if url.path() == "/" {
                    url.set_path("/invocations");
                }
                (url, Access::Key(api_key))
            }
            Address::Endpoint(name) => {
                let endpoint = endpoint(client.clone(), &name)?;
                (endpoint.url().clone(), Access::Aws(endpoint))
            }
        };
        Ok(Self { client, url, access })
    }

    /// The address without its password or query, which may be secrets.
    pub fn name(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    pub fn is_endpoint(&self) -> bool {
        matches!(self.access, Access::Aws(_))
    }

    /// Asks for the page `/info` beside the route.
    pub async fn info(&self) -> Reply {
        let mut url = self.url.clone();
        url.path_segments_mut().map(|mut path| _ = path.pop().push("info")).ok();
        self.send(self.client.get(url)).await.0
    }

    /// Gives the reply, and the fingerprint of the model that gave it if the server says. Ours
    /// refuses the request if it has another than the one `expected`.
    pub async fn post(&self, body: String, expected: Option<&str>) -> (Reply, Option<String>) {
        let attribute = format!("{FINGERPRINT_ATTRIBUTE}{}", expected.unwrap_or(ANY_FINGERPRINT));
        let headers = [("content-type", JSON), ("accept", JSON), (CUSTOM_ATTRIBUTES, &attribute)];
        let request = match &self.access {
            Access::Aws(endpoint) => match endpoint.post(&headers, body).await {
                Ok(signed) => signed,
                Err(cause) => return (Reply::Denial(cause.to_string()), None),
            },
            Access::Key(_) => {
                let request = self.client.post(self.url.clone()).body(body);
                headers.iter().fold(request, |request, &(name, value)| request.header(name, value))
            }
        };
        self.send(request).await
    }

    async fn send(&self, mut request: RequestBuilder) -> (Reply, Option<String>) {
        if let Access::Key(Some(key)) = &self.access {
            request = request.bearer_auth(key);
        }
        let mut fingerprint = None;
        let exchange = async {
            let mut response = request.send().await?;
            fingerprint = attributes(response.headers()).0;
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                    let problem =
                        format!("the answer is over the limit of {MAX_ANSWER_BYTES} bytes");
                    return Ok(Reply::Refusal(problem));
                }
                body.extend_from_slice(&chunk);
            }
            Ok(Reply::read(response.status().as_u16(), response.headers(), &body))
        };
        let reply = exchange.await.unwrap_or_else(|error: reqwest::Error| {
            // The outermost text holds the address, and the innermost the cause.
            let root = std::iter::successors(error.source(), |&error| error.source()).last();
            let cause = root.map_or("there was no reply".into(), ToString::to_string);
            match error {
                _ if error.is_builder() => Reply::Denial(cause),
                _ if error.is_connect() => Reply::busy(cause),
                _ if error.is_timeout() => Reply::Timeout(cause),
                _ => Reply::Failure(cause),
            }
        });
        (reply, fingerprint)
    }
}

fn endpoint(http: Client, name: &str) -> Result<aws::Client> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        let fix =
            "it takes an endpoint's name, of letters, digits and hyphens; --url takes an address";
        return Err(Error::Usage(format!("--endpoint cannot be `{name}`: {fix}")));
    }
    let region = aws::required_region()
        .map_err(|cause| Error::Usage(format!("--endpoint needs a region: {cause}")))?;
    let path = format!("/endpoints/{name}/invocations");
    Ok(aws::Client::new(http, aws::Service::SAGEMAKER_RUNTIME, &region, &path)?)
}
