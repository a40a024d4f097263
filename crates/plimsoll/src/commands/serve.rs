//! `plimsoll serve`.

mod joint;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use engine::{Blueprint, Options};
use futures::future::join_all;
use handler::Served;
use server::{Collector, Config, Metrics, OtlpProtocol, Places, Platform, Server};
use store::Depth;
use tasks::{Budget, Isolation};
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Command, Invocation};
use crate::logs;
use crate::model::{BodyMemory, ModelSettings};
use crate::models_dir::ModelsDir;
use crate::models_file::ModelsFile;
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
/// Elsewhere a burst from an async client waits in spare connections, which leaves this many.
const LEAST_SPARE_CONNECTIONS: usize = 128;
const PARSING_THREADS: usize = 8;

/// What the server is to serve.
enum Models {
    One(ModelSettings),
    /// Whatever callers load from a folder.
    Many(ModelSettings, ModelsDir),
    Listed(Box<ModelsFile>),
}

impl Models {
    fn validation_workers(&self) -> usize {
        match self {
            Self::One(one) | Self::Many(one, _) => one.tasks.validation_workers,
            Self::Listed(file) => {
                file.entries.iter().map(|it| it.settings.validation_workers).sum()
            }
        }
    }
}

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    let (models, config) = match ModelsFile::find(&settings, &invocation.given, Depth::Whole)? {
        Some(file) => {
            let each = file.entries.iter().map(|entry| &entry.settings);
            if !each.clone().any(has_slots) {
                warn_of_unused_folder(&invocation.given);
            }
            let config = config_of(&settings, &invocation.given, each)?;
            (Models::Listed(Box::new(file)), config)
        }
        None => unlisted(&invocation, &settings)?,
    };
    let runtime = runtime_with(models.validation_workers())?;
    let result = runtime.block_on(serve(models, config, &settings));
    // A download may still be running.
    runtime.shutdown_background();
    result
}

/// For a server that has no file of models.
fn unlisted(invocation: &Invocation, settings: &Settings) -> Result<(Models, Config)> {
    let mut model_settings = ModelSettings::new(settings, &invocation.given)?;
    let config = config(settings, &invocation.given)?;
    set_deadlines(&mut model_settings, settings, &config);
    let origin = invocation.given.choice("model").map(|choice| choice.origin.as_str());
    if let Some(origin) = origin.filter(|&it| settings.multi_model && it != "SAGEMAKER_BASE_DIR") {
        tracing::warn!("{origin} has no effect: a multi-model server loads what it is told to");
    }
    if !settings.multi_model && !has_slots(settings) {
        warn_of_unused_folder(&invocation.given);
    }
    let models = match settings.multi_model {
        true => Models::Many(model_settings, models_dir(settings, &invocation.given)),
        false => Models::One(model_settings),
    };
    Ok((models, config))
}

fn has_slots(settings: &Settings) -> bool {
    settings.enable_lora || settings.lora_adapters.is_some() || settings.max_loras > Some(0)
}

fn warn_of_unused_folder(given: &Given) {
    if let Some(choice) = given.choice("models_dir") {
        tracing::warn!("{} has no effect without --multi-model or --enable-lora", choice.origin);
    }
}

fn set_deadlines(model_settings: &mut ModelSettings, settings: &Settings, config: &Config) {
    model_settings.python.timeout = settings.handler_timeout.unwrap_or(config.deadline);
    model_settings.python.deadline = Some(config.deadline);
}

/// The threads that feed an engine.
pub fn runtime(settings: &Settings) -> std::io::Result<Runtime> {
    runtime_with(settings.validation_workers)
}

fn runtime_with(validation_workers: usize) -> std::io::Result<Runtime> {
    // The engine needs the cores, and one thread can feed several of them.
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() / 8).clamp(1, 4);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Tokenizing has its workers. Large bodies share the rest, for parsing.
    builder.max_blocking_threads(validation_workers + PARSING_THREADS);
    engine::os::forgo_huge_pages();
    builder.worker_threads(workers).enable_all().build()
}

async fn serve(models: Models, config: Config, settings: &Settings) -> Result<()> {
    let grace = settings.graceful_termination_timeout;
    let isolation = Isolation::Process { step_timeout: settings.step_timeout };
    let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let server = Server::listen(config.clone()).with_context(|| {
        format!("cannot listen on {}; choose another --host or --port", config.address)
    })?;
    tracing::info!("listening on http://{}; /ping says 503 until ready", server.address());
    let opening = async {
        match models {
            Models::One(one) => open(&server, one, config.clone(), isolation).await,
            Models::Many(each, folder) => {
                open_registry(&server, each, folder, &config, isolation, grace)
            }
            Models::Listed(file) => open_roster(&server, file, config.clone()).await,
        }
    };
    let opened = tokio::select! {
        opened = opening => opened,
        () = stop.asked() => return Ok(()),
    };
    let (result, grace) = match opened {
        Err(error) => (Err(error), Duration::ZERO),
        Ok(()) => {
            let fixed = server.served();
            tracing::info!("ready on http://{}", server.address());
            let site = for_a_browser(server.address());
            tracing::info!("try it at {site}/ui, and read its API at {site}/docs");
            tokio::select! {
                () = stop.asked() => (Ok(()), grace),
                causes = join_all(fixed.iter().map(Served::stopped)), if !settings.multi_model => {
                    (Err(anyhow!(causes.join("; "))), grace)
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

/// Browsers refuse the address that stands for every interface.
fn for_a_browser(address: SocketAddr) -> String {
    match address.ip().is_unspecified() {
        true => format!("http://localhost:{}", address.port()),
        false => format!("http://{address}"),
    }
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
) -> Result<()> {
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
    let (model, metrics) = on_own_thread(load).await?;
    Ok(server.open(model, metrics)?)
}

async fn open_roster(server: &Server, file: Box<ModelsFile>, config: Config) -> Result<()> {
    let (runtime, budget) = (Handle::current(), Budget::new(usize::MAX));
    let shared = Arc::clone(&budget);
    let load = move || joint::start(&file, &config, &shared, &runtime);
    let (models, plan) = on_own_thread(load).await?;
    Ok(server.open_roster(models, plan, budget)?)
}

/// The Hub's client runs a runtime of its own, which it cannot do on a thread of ours.
async fn on_own_thread<T: Send + 'static>(
    load: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, loaded) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("load".into()).spawn(move || sender.send(load()).is_ok())?;
    loaded.await.context("loading the model panicked")?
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

fn places(settings: &Settings, platform: Platform) -> Places {
    let usual = match platform {
        _ if settings.max_concurrent_requests.is_some() => 0,
        Platform::SageMaker | Platform::BatchTransform => SAGEMAKER_QUEUE,
        // TGI's clients count on its refusal.
        Platform::Other
            if settings.compat == tasks::Compat::Tgi || settings.max_connections.is_some() =>
        {
            0
        }
        Platform::Other => SPARE_CONNECTIONS - LEAST_SPARE_CONNECTIONS,
    };
    Places {
        running: settings.max_concurrent_requests.unwrap_or(USUAL_CONCURRENT_REQUESTS),
        queued: settings.max_queued_requests.unwrap_or(usual),
    }
}

pub fn config(settings: &Settings, given: &Given) -> Result<Config, Usage> {
    config_of(settings, given, [settings].into_iter())
}

/// For a server of models with these settings, each of which has its own queue.
pub fn config_of<'a>(
    settings: &Settings,
    given: &Given,
    models: impl Iterator<Item = &'a Settings>,
) -> Result<Config, Usage> {
    let platform = settings.platform.unwrap_or_else(|| detect_platform(given));
    // Each is just under SageMaker's own limit, so that the caller learns the reason.
    let [deadline, stream_deadline] = match platform {
        Platform::SageMaker => [58, 470],
        Platform::BatchTransform => [590, 590],
        Platform::Other => [3600, 3600],
    }
    .map(|seconds| settings.deadline.unwrap_or(Duration::from_secs(seconds)));
    let places: Vec<_> = models.map(|model| places(model, platform)).collect();
    let running: usize = places.iter().map(|places| places.running).sum();
    let waiting: usize = places.iter().map(|places| places.queued).sum();
    let admitted = running + waiting;
    let usual_connections = match platform {
        Platform::Other => running + SPARE_CONNECTIONS.max(waiting + LEAST_SPARE_CONNECTIONS),
        Platform::SageMaker | Platform::BatchTransform => admitted + SPARE_CONNECTIONS,
    };
    let max_connections = settings.max_connections.unwrap_or(usual_connections);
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
