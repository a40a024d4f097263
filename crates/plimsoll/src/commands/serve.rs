//! `plimsoll serve`.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use engine::{Blueprint, Options};
use futures::future::{OptionFuture, join_all};
use handler::Served;
use server::{Collector, Config, Metrics, OtlpProtocol, Platform, Server};
use tasks::{Budget, Isolation};
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Command, Invocation};
use crate::logs;
use crate::model::{BodyMemory, ModelSettings};
use crate::models_dir::ModelsDir;
use crate::settings::{Given, Group, Settings, Usage};
use crate::several::Several;
use crate::start::{self, Prepared};

pub const COMMAND: Command = Command {
    name: "serve",
    about: "Serve a model over HTTP",
    groups: Group::SERVING,
    arguments: std::convert::identity,
    run,
};

pub const USUAL_CONCURRENT_REQUESTS: usize = 128;
/// SageMaker turns a 429 into an error that boto3 does not retry, so there it is better to wait.
const SAGEMAKER_QUEUE: usize = 512;
/// Connections for clients that are idle, uploading, being refused or checking health.
const SPARE_CONNECTIONS: usize = 384;
const PARSING_THREADS: usize = 8;

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    let mut model_settings = ModelSettings::new(&settings, &invocation.given)?;
    let config = config(&settings, &invocation.given)?;
    model_settings.python.timeout = settings.handler_timeout.unwrap_or(config.deadline);
    model_settings.python.deadline = Some(config.deadline);
    let origin = invocation.given.choice("model").map(|choice| choice.origin.as_str());
    if let Some(origin) = origin.filter(|&it| settings.multi_model && it != "SAGEMAKER_BASE_DIR") {
        tracing::warn!("{origin} has no effect: a multi-model server loads what it is told to");
    }
    let has_slots =
        settings.enable_lora || settings.lora_adapters.is_some() || settings.max_loras > Some(0);
    if let Some(choice) =
        invocation.given.choice("models_dir").filter(|_| !settings.multi_model && !has_slots)
    {
        tracing::warn!("{} has no effect without --multi-model or --enable-lora", choice.origin);
    }
    let models = settings.multi_model.then(|| models_dir(&settings, &invocation.given));
    let runtime = runtime(&settings)?;
    let result = runtime.block_on(serve(model_settings, models, config, &settings));
    // A download may still be running.
    runtime.shutdown_background();
    result
}

/// The threads that feed an engine.
pub fn runtime(settings: &Settings) -> std::io::Result<Runtime> {
    // The engine needs the cores, and one thread can feed several of them.
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() / 8).clamp(1, 4);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Tokenizing has its workers. Large bodies share the rest, for parsing.
    builder.max_blocking_threads(settings.validation_workers + PARSING_THREADS);
    engine::os::forgo_huge_pages();
    builder.worker_threads(workers).enable_all().build()
}

/// With `models`, it is a multi-model server.
async fn serve(
    model_settings: ModelSettings,
    models: Option<ModelsDir>,
    config: Config,
    settings: &Settings,
) -> Result<()> {
    let grace = settings.graceful_termination_timeout;
    let isolation = Isolation::Process { step_timeout: settings.step_timeout };
    let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let server = Server::listen(config.clone()).with_context(|| {
        format!("cannot listen on {}; choose another --host or --port", config.address)
    })?;
    tracing::info!("listening on http://{}; /ping says 503 until ready", server.address());
    let opening = async {
        match models {
            Some(models) => {
                open_registry(&server, model_settings, models, &config, isolation, grace)
                    .map(|()| None)
            }
            None => open(&server, model_settings, config.clone(), isolation).await.map(Some),
        }
    };
    let opened = tokio::select! {
        opened = opening => opened,
        () = stop.asked() => return Ok(()),
    };
    let (result, grace) = match opened {
        Err(error) => (Err(error), Duration::ZERO),
        Ok(only) => {
            tracing::info!("ready on http://{}", server.address());
            tokio::select! {
                () = stop.asked() => (Ok(()), grace),
                Some(cause) = OptionFuture::from(only.as_ref().map(Served::stopped)) => {
                    (Err(anyhow!(cause)), grace)
                }
            }
        }
    };
    if result.is_ok() {
        tracing::info!("stopping; requests in progress have {grace:?} to finish");
    }
    let served = server.served();
    tokio::select! {
        () = server.drain(grace) => {}
        () = stop.asked() => {}
    }
    join_all(served.iter().map(Served::stop)).await;
    result
}

/// SIGTERM and Ctrl-C.
struct Stop([Signal; 2]);

impl Stop {
    async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn open(
    server: &Server,
    model_settings: ModelSettings,
    config: Config,
    isolation: Isolation,
) -> Result<Served> {
    let runtime = Handle::current();
    let load = move || {
        let prepared = Prepared::new(&model_settings, &runtime)?;
        let blueprint = blueprint(&prepared, &model_settings.options, &config)?;
        blueprint.iter().for_each(|blueprint| logs::show_plan(&blueprint.plan));
        let (metrics, on_step) = Metrics::new(blueprint.as_ref().map(|it| &it.plan.limits));
        let model = prepared.start(blueprint.as_ref(), isolation, on_step)?;
        start::warm_up(&model, &runtime)?;
        anyhow::Ok((model, metrics))
    };
    // The Hub's client runs a runtime of its own, which it cannot do on a thread of ours.
    let (sender, loaded) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("load".into()).spawn(move || sender.send(load()).is_ok())?;
    let (model, metrics) = loaded.await.context("loading the model panicked")??;
    let served = model.served.clone();
    server.open(model, metrics)?;
    Ok(served)
}

/// The plan, if there is to be an engine, once it is known to leave the server enough memory.
pub fn blueprint(
    prepared: &Prepared,
    options: &Options,
    config: &Config,
) -> Result<Option<Blueprint>> {
    let blueprint = prepared.plan(options, &edge(config))?;
    match blueprint.as_ref().map(|blueprint| &blueprint.plan.limits) {
        Some(it) => config.check_memory(it.edge_bytes, prepared.tasks.tokenizing_bytes(it))?,
        None => config.check_memory(config.unplanned_bytes(), 0)?,
    }
    Ok(blueprint)
}

fn open_registry(
    server: &Server,
    mut model_settings: ModelSettings,
    models: ModelsDir,
    config: &Config,
    isolation: Isolation,
    grace: Duration,
) -> Result<()> {
    let budget = Budget::new(0);
    let (metrics, on_step) = Metrics::new(None);
    model_settings.tasks.budget = Some(Arc::clone(&budget));
    let loader =
        Several::new(model_settings, models, config.unplanned_bytes(), isolation, on_step)?;
    Ok(server.open_registry(loader, budget, grace, metrics)?)
}

fn models_dir(settings: &Settings, given: &Given) -> ModelsDir {
    let base = crate::model::sagemaker_folder(given);
    let folder = settings.models_dir.clone().unwrap_or_else(|| base.join("models"));
    tracing::info!("POST /models loads from {}; --models-dir sets another", folder.display());
    ModelsDir(folder)
}

pub fn edge(config: &Config) -> BodyMemory {
    BodyMemory { wanted: config.wanted_bytes(), least: config.least_bytes() }
}

pub fn config(settings: &Settings, given: &Given) -> Result<Config, Usage> {
    let platform = settings.platform.unwrap_or_else(|| detect_platform(given));
    // Each is just under SageMaker's own limit, so that the caller learns the reason.
    let [deadline, stream_deadline] = match platform {
        Platform::SageMaker => [58, 470],
        Platform::BatchTransform => [590, 590],
        Platform::Other => [3600, 3600],
    }
    .map(|seconds| settings.deadline.unwrap_or(Duration::from_secs(seconds)));
    let queues = platform != Platform::Other && settings.max_concurrent_requests.is_none();
    let waiting = settings.max_queued_requests.unwrap_or(if queues { SAGEMAKER_QUEUE } else { 0 });
    let running = settings.max_concurrent_requests.unwrap_or(USUAL_CONCURRENT_REQUESTS);
    let admitted = running + waiting;
    let max_connections = settings.max_connections.unwrap_or(admitted + SPARE_CONNECTIONS);
    if max_connections <= admitted {
        return Err(Usage(format!(
            "{} is {max_connections}, but {admitted} requests may run or wait, and a health check \
             needs one more; raise it, or lower --max-concurrent-requests",
            given.origin("max_connections")
        )));
    }
    Ok(Config {
        address: SocketAddr::new(settings.host, settings.port),
        platform,
        is_tei: settings.compat == tasks::Compat::Tei,
        api_key: settings.api_key.clone(),
        origins: settings.cors_allow_origin.clone(),
        hosts: settings.allow_host.clone(),
        payload_limit: settings.payload_limit,
        edge_bytes: settings.edge_memory,
        max_concurrent_requests: running,
        max_queued_requests: waiting,
        max_connections,
        max_client_batch_size: settings.max_client_batch_size,
        deadline,
        stream_deadline: settings.stream_deadline.unwrap_or(stream_deadline),
        idle_timeout: settings.idle_timeout,
        stall_timeout: settings.stall_timeout,
        batch_strategy: settings.batch_strategy,
        max_concurrent_transforms: settings.max_concurrent_transforms,
        parameters: settings.parameters.clone(),
        compute_type: settings.compute_type.clone(),
        collector: collector(settings, given)?,
    })
}

/// The protocol is checked only if it is used, since its variables may be meant for another program.
fn collector(settings: &Settings, given: &Given) -> Result<Option<Collector>, Usage> {
    let Some(endpoint) = settings.otlp_endpoint.clone() else { return Ok(None) };
    let protocol = match settings.otlp_protocol.to_lowercase().as_str() {
        "grpc" => OtlpProtocol::Grpc,
        "http/protobuf" => OtlpProtocol::HttpProtobuf,
        other => {
            let origin = given.origin("otlp_protocol");
            let problem = format!("{origin} cannot be `{other}`: it takes grpc or http/protobuf");
            return Err(Usage(problem));
        }
    };
    Ok(Some(Collector { endpoint, protocol, service_name: settings.otlp_service_name.clone() }))
}

fn detect_platform(given: &Given) -> Platform {
    let has_variables = given.environment.keys().any(|name| name.starts_with("SAGEMAKER_"));
    if has_variables || Path::new("/opt/ml").exists() {
        Platform::SageMaker
    } else {
        Platform::Other
    }
}
