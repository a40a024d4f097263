//! One request to a server or a SageMaker endpoint.

use std::error::Error as _;
use std::time::Duration;

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Url};

use super::reply::Reply;
use crate::aws;
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a server's own longest deadline.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3700);
const MAX_ANSWER_BYTES: usize = 16 << 20;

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
    Aws { credentials: AwsCredentialProvider, region: String },
}

impl Wire {
    pub fn new(address: Address) -> Result<Self> {
        let (url, access) = match address {
            Address::Server { mut url, api_key } => {
                if url.path() == "/" {
                    url.set_path("/invocations");
                }
                (url, Access::Key(api_key))
            }
            Address::Endpoint(name) => endpoint(&name)?,
        };
        let client = Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(ANSWER_TIMEOUT);
        let client = client.redirect(reqwest::redirect::Policy::none()).build();
        Ok(Self {
            client: client.map_err(|cause| Error::cannot("make", "a client", cause))?,
            url,
            access,
        })
    }

    /// The address without its password or query, which may be secrets.
    pub fn name(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    pub fn is_endpoint(&self) -> bool {
        matches!(self.access, Access::Aws { .. })
    }

    /// Asks for the page `/info` beside the route.
    pub async fn info(&self) -> Reply {
        let mut url = self.url.clone();
        url.path_segments_mut().map(|mut path| _ = path.pop().push("info")).ok();
        self.send(self.client.get(url)).await
    }

    pub async fn post(&self, body: String) -> Reply {
        let json = HeaderValue::from_static("application/json");
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, json.clone()), (ACCEPT, json)]);
        if let Access::Aws { credentials, region } = &self.access {
            let mut request = HttpRequest::new(body.clone().into());
            *request.method_mut() = Method::POST;
            *request.uri_mut() = self.url.as_str().parse().expect("a URL is a URI");
            *request.headers_mut() = headers;
            let signed = credentials.get_credential().await.and_then(|credential| {
                AwsAuthorizer::new(&credential, "sagemaker", region)
                    .try_authorize(&mut request, None)
            });
            if let Err(cause) = signed {
                return Reply::Denial(format!("there are no AWS credentials: {cause}"));
            }
            headers = request.into_parts().0.headers;
        }
        self.send(self.client.post(self.url.clone()).headers(headers).body(body)).await
    }

    async fn send(&self, mut request: RequestBuilder) -> Reply {
        if let Access::Key(Some(key)) = &self.access {
            request = request.bearer_auth(key);
        }
        let exchange = async {
            let (mut response, mut body) = (request.send().await?, Vec::new());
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
        exchange.await.unwrap_or_else(|error: reqwest::Error| {
            // The outermost text holds the address, and the innermost the cause.
            let root = std::iter::successors(error.source(), |&error| error.source()).last();
            let cause = root.map_or("there was no reply".into(), ToString::to_string);
            match error {
                _ if error.is_builder() => Reply::Denial(cause),
                _ if error.is_connect() => Reply::busy(cause),
                _ => Reply::Failure(cause),
            }
        })
    }
}

fn endpoint(name: &str) -> Result<(Url, Access)> {
    let is_name =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if name.is_empty() || !is_name(name) {
        let fix =
            "it takes an endpoint's name, of letters, digits and hyphens; --url takes an address";
        return Err(Error::Usage(format!("--endpoint cannot be `{name}`: {fix}")));
    }
    let region = aws::region().filter(|region| is_name(region));
    let region = region.ok_or(Error::Usage("--endpoint needs a region; set AWS_REGION".into()))?;
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let base = aws::address("SAGEMAKER_RUNTIME");
    let base = base.unwrap_or(format!("https://runtime.sagemaker.{region}.{domain}"));
    let url = format!("{}/endpoints/{name}/invocations", base.trim_end_matches('/')).parse();
    let url = url.map_err(|cause| Error::cannot("use", "AWS_ENDPOINT_URL", cause))?;
    // The library finds and renews credentials only for a bucket, though it never asks it anything.
    let store = aws::builder()?.with_bucket_name(name).build();
    let store = store.map_err(|cause| Error::cannot("find", "AWS credentials", cause))?;
    Ok((url, Access::Aws { credentials: store.credentials().clone(), region }))
}
