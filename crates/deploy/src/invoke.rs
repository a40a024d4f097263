//! One request to an endpoint, and its answer.

use std::io::Read;
use std::time::{Duration, Instant};

use aws::{Bucket, Service, Url};

use crate::api::{Api, Called, Cause, MOST_REPLY_BYTES, Refusal, Reply, printable};
use crate::resource::Kind;
use crate::status::kind_of;
use crate::{Error, Interrupts, LONGEST_TIMEOUT, Name, Result};

/// Longer than the 60 s that SageMaker allows, and the minutes of a serverless endpoint's start.
const TIMEOUT: Duration = Duration::from_secs(300);
/// SageMaker's limit on the body of an asynchronous request that is not on S3.
const MOST_INLINE_BYTES: usize = 128_000;
/// An asynchronous request may queue for six hours, and then run for one.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 3600);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Invocation {
    pub endpoint: Name,
    pub body: Body,
    pub content_type: String,
    pub accept: String,
}

pub enum Body {
    Here(Vec<u8>),
    /// For an asynchronous endpoint.
    OnS3(Url),
}

impl Invocation {
    pub fn preview(&self) -> String {
        let Self { endpoint, content_type, accept, .. } = self;
        let (operation, body) = match &self.body {
            Body::OnS3(url) => {
                ("InvokeEndpointAsync", format!("InputLocation: {}", printable(&url.to_string())))
            }
            Body::Here(bytes) => {
                let text =
                    str::from_utf8(bytes).map_or(format!("({} bytes)", bytes.len()), printable);
                (
                    "InvokeEndpoint, or InvokeEndpointAsync if the endpoint is asynchronous",
                    format!("\n{text}"),
                )
            }
        };
        format!(
            "# {operation}\nEndpointName: {endpoint}\nContentType: {content_type}\nAccept: {accept}\n{body}\n"
        )
    }

    /// The body of the answer. An asynchronous endpoint's is waited for.
    pub fn send(&self) -> Result<Vec<u8>> {
        let api = &Api::new(Vec::new())?;
        match &self.body {
            Body::Here(body) if !self.is_asynchronous(api) => {
                let headers = [("content-type", &*self.content_type), ("accept", &self.accept)];
                let reply = self.post(api, "InvokeEndpoint", "invocations", &headers, body)?;
                if let Some(notices) = header(&reply, "x-amzn-sagemaker-custom-attributes") {
                    tracing::warn!("{}", api.quote(notices));
                }
                Ok(reply.body)
            }
            Body::Here(body) if body.len() > MOST_INLINE_BYTES => Err(Error(format!(
                "the body has {} bytes, and an asynchronous endpoint takes {MOST_INLINE_BYTES}; put \
                 it on S3, and give --input",
                body.len()
            ))),
            Body::Here(body) => self.queue(api, None, body),
            Body::OnS3(url) => self.queue(api, Some(&url.to_string()), &[]),
        }
    }

    /// Someone who may only invoke cannot find out, and then SageMaker's refusal says so.
    fn is_asynchronous(&self, api: &Api) -> bool {
        // AWS has nothing on the endpoint of a stand-in.
        if Service::SAGEMAKER_RUNTIME.has_custom_address()
            && !Service::SAGEMAKER.has_custom_address()
        {
            return false;
        }
        let configuration = || {
            let endpoint = Kind::Endpoint.named(api, &self.endpoint).describe().ok()??;
            Kind::Configuration.named_in(api, &endpoint)?.describe().ok()?
        };
        configuration().is_some_and(|it| kind_of(&it) == "asynchronous")
    }

    fn post(
        &self,
        api: &Api,
        operation: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Called<Reply> {
        let path = format!("/endpoints/{}/{route}", self.endpoint);
        // After any other failure the model may have begun, and would do the work twice.
        let was_not_begun = |refusal: &Refusal| refusal.cause == Cause::Throttled;
        api.retry(operation, was_not_begun, || {
            api.post(Service::SAGEMAKER_RUNTIME, &path, headers, body, TIMEOUT)
        })
    }

    fn queue(&self, api: &Api, location: Option<&str>, body: &[u8]) -> Result<Vec<u8>> {
        let timeout = LONGEST_TIMEOUT.to_string();
        let mut headers = vec![
            ("x-amzn-sagemaker-content-type", &*self.content_type),
            ("x-amzn-sagemaker-accept", &self.accept),
            ("x-amzn-sagemaker-invocationtimeoutseconds", &timeout),
        ];
        headers.extend(location.map(|url| ("x-amzn-sagemaker-inputlocation", url)));
        let interrupts = Interrupts::catch()?;
        let reply = self.post(api, "InvokeEndpointAsync", "async-invocations", &headers, body)?;
        let url = |name| header(&reply, name)?.parse::<Url>().ok();
        let output = url("x-amzn-sagemaker-outputlocation");
        let output =
            output.ok_or(Error("SageMaker did not say where the answer will be".into()))?;
        let failure = url("x-amzn-sagemaker-failurelocation");
        tracing::info!("the request is queued, and its answer will be at {output}");

        let carries_on = |cause: Error| {
            cause.and(format!("The request carries on, and its answer will be at {output}"))
        };
        let start = Instant::now();
        let mut pause = FIRST_PAUSE;
        while start.elapsed() < LONGEST_WAIT {
            if let Some(answer) = fetch(&output).map_err(carries_on)? {
                return Ok(answer);
            } else if let Some(reason) =
                failure.as_ref().map_or(Ok(None), fetch).map_err(carries_on)?
            {
                return Err(Error(format!(
                    "the request failed: {}",
                    api.quote(&String::from_utf8_lossy(&reason))
                )));
            }
            interrupts.sleep(pause).map_err(carries_on)?;
            pause = LONGEST_PAUSE.min(pause.mul_f64(1.5));
        }
        Err(Error(format!(
            "nothing came to {output} in 7 hours; see {}",
            self.endpoint.command("logs")
        )))
    }
}

fn header<'a>(reply: &'a Reply, name: &str) -> Option<&'a str> {
    reply.headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
}

fn fetch(url: &Url) -> Result<Option<Vec<u8>>> {
    let bucket = Bucket::open(&url.bucket)?;
    let Some(object) = bucket.head(&url.key)? else { return Ok(None) };
    if object.bytes > MOST_REPLY_BYTES as u64 {
        return Err(Error(format!(
            "{url} has {} bytes, and at most {MOST_REPLY_BYTES} are printed",
            object.bytes
        )));
    }
    let mut bytes = Vec::new();
    let read = bucket.read_unchanged(&object)?.read_to_end(&mut bytes);
    read.map(|_| Some(bytes)).map_err(|cause| Error(format!("cannot read {url}: {cause}")))
}
