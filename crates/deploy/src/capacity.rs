//! How much a live endpoint takes on. An update keeps that, so it is read before the update is
//! planned.

use serde_json::Value;

use crate::api::Api;
use crate::resource::Kind;
use crate::scaling::{LiveScaling, Scalable};
use crate::{Name, Result};

#[derive(Clone, Copy)]
pub struct ServerlessSize {
    pub mebibytes: usize,
    pub concurrency: u32,
}

/// `None` unless there is such an endpoint, and it is serverless.
pub fn serverless_size(endpoint: &Name) -> Result<Option<ServerlessSize>> {
    let variant = variant(&Api::new(Vec::new())?, endpoint)?;
    let number = |field| variant["ServerlessConfig"][field].as_u64();
    let both = number("MemorySizeInMB").zip(number("MaxConcurrency"));
    Ok(both.map(|(mebibytes, concurrency)| ServerlessSize {
        mebibytes: mebibytes as usize,
        concurrency: concurrency as u32,
    }))
}

/// `None` unless there is such an endpoint, and it scales.
pub fn live_scaling(endpoint: &Name) -> Result<Option<LiveScaling>> {
    let api = &Api::new(Vec::new())?;
    let variant = variant(api, endpoint)?;
    let Some(variant) = variant["VariantName"].as_str() else { return Ok(None) };
    Ok(Scalable { endpoint, variant, is_asynchronous: false }.read(api)?)
}

/// The first variant of the endpoint's configuration, or null.
fn variant(api: &Api, endpoint: &Name) -> Result<Value> {
    let endpoint = Kind::Endpoint.named(api, endpoint).describe()?.unwrap_or_default();
    let configuration = Kind::Configuration.named_in(api, &endpoint).map(|it| it.describe());
    Ok(configuration.transpose()?.flatten().unwrap_or_default()["ProductionVariants"][0].clone())
}
