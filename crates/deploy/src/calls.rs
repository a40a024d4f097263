//! The requests that create a deployment.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Map, Value, json};

use crate::api::{Call, SAGEMAKER};
use crate::resource::Kind;
use crate::{
    CONTENTS_TAG, Deployment, ENDPOINT_TAG, MOST_TAGS, Name, OWNER_TAG, Patch, Privacy, Target,
    Timeouts, Transform, Variable,
};

const VARIANT: &str = "AllTraffic";
const DIGEST_BYTES: usize = 8;

/// What an update keeps of the live endpoint, unless the deployment says otherwise. The default is
/// that of a new endpoint.
pub struct Inherited {
    pub variant: String,
    pub count: u32,
    pub privacy: Privacy,
    /// The endpoint's tags that are the user's.
    pub tags: Vec<(String, String)>,
}

impl Default for Inherited {
    fn default() -> Self {
        Self { variant: VARIANT.into(), count: 1, privacy: Privacy::default(), tags: Vec::new() }
    }
}

/// Gives a variable's value, or what stands for it.
pub type Show = fn(&Variable) -> &str;

/// The calls that make a deployment, in order. The last starts the endpoint, its update, or the job.
pub fn calls(deployment: &Deployment, inherited: &Inherited, show: Show) -> Vec<(Kind, Call)> {
    let mut calls = unpatched(deployment, inherited, show);
    calls.iter_mut().for_each(|(_, call)| Patch::apply_all(&deployment.patches, call));
    calls
}

pub fn unpatched(deployment: &Deployment, inherited: &Inherited, show: Show) -> Vec<(Kind, Call)> {
    let name = &deployment.name;
    let revision = &deployment.revision();
    let tags = tags(deployment, inherited);
    let create = |kind: Kind, name: &Name, fields: Value| {
        let mut request = Map::from_iter([(kind.name_field(), json!(name.as_str()))]);
        request.extend(fields.as_object().cloned().unwrap_or_default());
        request.insert("Tags".into(), tags.clone());
        let operation = format!("Create{}", kind.noun());
        (kind, Call::new(&SAGEMAKER, &operation, without_nulls(request.into())))
    };
    let model = create(Kind::Model, revision, model(deployment, inherited, show));
    if let Target::Transform(job) = &deployment.target {
        return vec![model, create(Kind::Job, name, transform(deployment, job))];
    }
    let configuration =
        configuration(deployment, revision, inherited, deployment.count(inherited.count));
    let endpoint = if deployment.is_update {
        let request =
            json!({"EndpointName": name.as_str(), "EndpointConfigName": revision.as_str()});
        (Kind::Endpoint, Call::new(&SAGEMAKER, "UpdateEndpoint", request))
    } else {
        create(Kind::Endpoint, name, json!({"EndpointConfigName": revision.as_str()}))
    };
    vec![model, create(Kind::Configuration, revision, configuration), endpoint]
}

/// A digest of an endpoint's model and configuration, which is the same for each run of one
/// command. `None` for a job, and if it is unknown whether the model's files have changed.
pub fn contents(deployment: &Deployment) -> Option<String> {
    if matches!(deployment.target, Target::Transform(_)) {
        return None;
    }
    let new = &Inherited::default();
    let mut parts = vec![
        model(deployment, new, |it| &it.value),
        configuration(deployment, &deployment.name, new, deployment.host.count.unwrap_or(0)),
        json!(deployment.tags),
        json!(
            ["CreateModel", "CreateEndpointConfig"]
                .map(|it| Patch::all_for(&deployment.patches, it))
        ),
    ];
    if let Some(data) = &deployment.data {
        parts.push(data.version.as_deref()?.into());
    }
    // An upload's folder is named for the run.
    let text = Value::from(parts).to_string().replace(&deployment.id, "");
    Some(hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..DIGEST_BYTES]))
}

/// What can be spared for lack of room comes last: the digest, and the tags that the endpoint itself
/// still has.
fn tags(deployment: &Deployment, inherited: &Inherited) -> Value {
    let contents = contents(deployment);
    let mut tags = vec![(OWNER_TAG, deployment.id.as_str())];
    tags.extend(deployment.is_update.then_some((ENDPOINT_TAG, deployment.name.as_str())));
    tags.extend(deployment.tags.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    tags.extend(contents.as_deref().map(|digest| (CONTENTS_TAG, digest)));
    let kept =
        inherited.tags.iter().filter(|(key, _)| deployment.tags.iter().all(|it| it.0 != *key));
    tags.extend(kept.map(|(key, value)| (key.as_str(), value.as_str())));
    tags.into_iter()
        .take(MOST_TAGS)
        .map(|(key, value)| json!({"Key": key, "Value": value}))
        .collect()
}

fn model(deployment: &Deployment, inherited: &Inherited, show: Show) -> Value {
    let privacies = [&deployment.privacy, &inherited.privacy];
    let vpc = privacies.iter().find(|it| !it.subnets.is_empty());
    json!({
        "ExecutionRoleArn": deployment.role,
        "PrimaryContainer": container(deployment, show),
        "VpcConfig": vpc.map(|it| json!({"Subnets": it.subnets, "SecurityGroupIds": it.security_groups})),
        "EnableNetworkIsolation": privacies.iter().any(|it| it.is_isolated).then_some(true),
    })
}

fn container(deployment: &Deployment, show: Show) -> Value {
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

fn configuration(
    deployment: &Deployment,
    model: &Name,
    inherited: &Inherited,
    count: u32,
) -> Value {
    let host = &deployment.host;
    let kms_key = deployment.privacy.kms_key.as_ref().or(inherited.privacy.kms_key.as_ref());
    let on_instances = |timeouts: &Timeouts, routing: Option<&str>| {
        json!({
            "VariantName": inherited.variant,
            "ModelName": model.as_str(),
            "InstanceType": host.instance,
            "InitialInstanceCount": count,
            "InitialVariantWeight": 1,
            "VolumeSizeInGB": host.disk_gigabytes,
            "InferenceAmiVersion": host.image,
            "ModelDataDownloadTimeoutInSeconds": timeouts.download,
            "ContainerStartupHealthCheckTimeoutInSeconds": timeouts.startup,
            "RoutingConfig": routing.map(|strategy| json!({"RoutingStrategy": strategy})),
        })
    };
    let (variant, asynchronous) = match &deployment.target {
        // Requests differ so much in length that a random choice leaves instances idle.
        Target::RealTime { timeouts } => {
            (on_instances(timeouts, Some("LEAST_OUTSTANDING_REQUESTS")), None)
        }
        Target::Asynchronous { timeouts, output, concurrency } => {
            let client =
                concurrency.map(|most| json!({"MaxConcurrentInvocationsPerInstance": most}));
            let output = json!({
                "S3OutputPath": output.to_string(),
                "S3FailurePath": output.join("failures/").to_string(),
                "KmsKeyId": kms_key,
            });
            (
                on_instances(timeouts, None),
                Some(json!({"OutputConfig": output, "ClientConfig": client})),
            )
        }
        Target::Serverless { mebibytes, concurrency } => {
            let variant = json!({
                "VariantName": inherited.variant,
                "ModelName": model.as_str(),
                "ServerlessConfig": {"MemorySizeInMB": mebibytes, "MaxConcurrency": concurrency},
            });
            (variant, None)
        }
        Target::Transform(_) => unreachable!("a job has no configuration"),
    };
    json!({"ProductionVariants": [variant], "AsyncInferenceConfig": asynchronous, "KmsKeyId": kms_key})
}

/// The strategy, payload and concurrency are left to the container's `/execution-parameters`.
fn transform(deployment: &Deployment, job: &Transform) -> Value {
    let host = &deployment.host;
    let kms_key = deployment.privacy.kms_key.as_ref();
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
            "KmsKeyId": kms_key,
        },
        "TransformResources": {
            "InstanceType": host.instance,
            "InstanceCount": deployment.count(1),
            "TransformAmiVersion": host.image,
            // SageMaker refuses a key for an instance's own disk, which its hardware encrypts.
            "VolumeKmsKeyId": kms_key.filter(|_| !host.has_own_disk()),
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
