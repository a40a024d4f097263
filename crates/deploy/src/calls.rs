//! The requests that create a deployment.

use serde_json::{Map, Value, json};

use crate::resource::Kind;
use crate::{Deployment, OWNER_TAG, Target, Transform, Variable};

const VARIANT: &str = "AllTraffic";

/// The calls that create a deployment, in order. `show` gives a variable's value.
pub fn calls(deployment: &Deployment, show: fn(&Variable) -> &str) -> Vec<(Kind, Value)> {
    let name = deployment.name.as_str();
    let model = json!({
        "ExecutionRoleArn": deployment.role,
        "PrimaryContainer": container(deployment, show),
    });
    let mut calls = vec![(Kind::Model, model)];
    match &deployment.target {
        Target::Transform(job) => calls.push((Kind::Job, transform(deployment, job))),
        Target::RealTime { .. } | Target::Asynchronous { .. } => calls.extend([
            (Kind::Configuration, configuration(deployment)),
            (Kind::Endpoint, json!({"EndpointConfigName": name})),
        ]),
    }
    let complete = |(kind, fields): (Kind, Value)| {
        let mut request = Map::from_iter([(kind.name_field(), json!(name))]);
        request.extend(fields.as_object().cloned().unwrap_or_default());
        request.insert("Tags".into(), tags(deployment));
        (kind, without_nulls(request.into()))
    };
    calls.into_iter().map(complete).collect()
}

fn tags(deployment: &Deployment) -> Value {
    let given = deployment.tags.iter().map(|(key, value)| (key.as_str(), value));
    let all = [(OWNER_TAG, &deployment.id)].into_iter().chain(given);
    all.map(|(key, value)| json!({"Key": key, "Value": value})).collect()
}

fn container(deployment: &Deployment, show: fn(&Variable) -> &str) -> Value {
    let mut container = json!({"Image": deployment.image});
    match deployment.data.as_ref().map(|data| &data.url) {
        Some(folder) if folder.is_folder() => {
            container["ModelDataSource"] = json!({"S3DataSource": {
                "S3Uri": folder.to_string(),
                "S3DataType": "S3Prefix",
                "CompressionType": "None",
            }});
        }
        Some(archive) => container["ModelDataUrl"] = archive.to_string().into(),
        None => {}
    }
    container["Environment"] = deployment.variables.iter().map(|it| (&it.name, show(it))).collect();
    container
}

fn configuration(deployment: &Deployment) -> Value {
    let host = &deployment.host;
    let (timeouts, routing, asynchronous) = match &deployment.target {
        // Requests differ so much in length that a random choice leaves instances idle.
        Target::RealTime { timeouts } => {
            (timeouts, Some(json!({"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"})), None)
        }
        Target::Asynchronous { timeouts, output, concurrency } => {
            let client =
                concurrency.map(|most| json!({"MaxConcurrentInvocationsPerInstance": most}));
            let (output, failures) = (output.to_string(), output.join("failures/").to_string());
            let output = json!({"S3OutputPath": output, "S3FailurePath": failures});
            (timeouts, None, Some(json!({"OutputConfig": output, "ClientConfig": client})))
        }
        Target::Transform(_) => unreachable!("a job has no configuration"),
    };
    json!({
        "ProductionVariants": [{
            "VariantName": VARIANT,
            "ModelName": deployment.name.as_str(),
            "InstanceType": host.instance,
            "InitialInstanceCount": host.count,
            "InitialVariantWeight": 1,
            "VolumeSizeInGB": host.disk_gigabytes,
            "InferenceAmiVersion": host.image,
            "ModelDataDownloadTimeoutInSeconds": timeouts.download,
            "ContainerStartupHealthCheckTimeoutInSeconds": timeouts.startup,
            "RoutingConfig": routing,
        }],
        "AsyncInferenceConfig": asynchronous,
    })
}

/// The strategy, payload and concurrency are left to the container's `/execution-parameters`.
fn transform(deployment: &Deployment, job: &Transform) -> Value {
    let host = &deployment.host;
    let split = if job.by_line { "Line" } else { "None" };
    json!({
        "ModelName": deployment.name.as_str(),
        "TransformInput": {
            "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": job.input.to_string()}},
            "ContentType": job.content_type,
            "CompressionType": job.gzipped.then_some("Gzip"),
            "SplitType": split,
        },
        "TransformOutput": {
            "S3OutputPath": job.output.to_string(),
            "Accept": job.accept,
            "AssembleWith": split,
        },
        "TransformResources": {
            "InstanceType": host.instance,
            "InstanceCount": host.count,
            "TransformAmiVersion": host.image,
        },
        "ModelClientConfig": {"InvocationsTimeoutInSeconds": job.request_seconds},
    })
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => (fields.into_iter().filter(|(_, value)| !value.is_null()))
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
