//! `plimsoll serve`.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use server::{Collector, Config, Metrics, Model, Platform, Server};
use tasks::{Isolation, Service};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Command, Invocation};
use crate::logs;
use crate::model::{Edge, Order};
use crate::settings::{Given, Group, Settings, Usage};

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
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    let order = Order::new(&settings, &invocation.given)?;
    let config = config(&settings, &invocation.given)?;
    let runtime = runtime(&settings)?;
    let result = runtime.block_on(serve(order, config, &settings));
    // A download may still be running.
    runtime.shutdown_background();
    result
}

/// The threads that feed an engine.
pub fn runtime(settings: &Settings) -> std::io::Result<Runtime> {
    // The engine needs the cores, and one thread can feed several of them.
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() / 8).clamp(1, 4);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Tokenizing and grammars have their workers. Large bodies share the rest, for parsing.
    builder.max_blocking_threads(2 * settings.validation_workers + PARSING_THREADS);
    engine::os::forgo_huge_pages();
    builder.worker_threads(workers).enable_all().build()
}

async fn serve(order: Order, config: Config, settings: &Settings) -> Result<()> {
    let grace = settings.graceful_termination_timeout;
    let isolation = Isolation::Process { step_timeout: settings.step_timeout };
    let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let server = Server::listen(config.clone()).with_context(|| {
        format!("cannot listen on {}; choose another --host or --port", config.address)
    })?;
    tracing::info!("listening on http://{}; /ping says 503 until ready", server.address());
    let model = tokio::select! {
        model = load(order, config, isolation) => model,
        () = stop.asked() => return Ok(()),
    };
    let opened = model.and_then(|model| {
        let service = model.service.clone();
        server.open(model)?;
        Ok(service)
    });
    let (result, grace) = match &opened {
        Err(_) => (Ok(()), Duration::ZERO),
        Ok(service) => {
            tracing::info!("ready on http://{}", server.address());
            tokio::select! {
                () = stop.asked() => (Ok(()), grace),
                cause = service.stopped() => (Err(anyhow!("the engine stopped: {cause}")), grace),
            }
        }
    };
    if opened.is_ok() && result.is_ok() {
        tracing::info!("stopping; requests in progress have {grace:?} to finish");
    }
    tokio::select! {
        () = server.drain(grace) => {}
        () = stop.asked() => {}
    }
    opened?.stop();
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

async fn load(order: Order, config: Config, isolation: Isolation) -> Result<Model> {
    let start = move || {
        let repository = order.open()?;
        let blueprint = order.plan(&repository, &edge(&config))?;
        let limits = &blueprint.plan.limits;
        config.check_memory(limits.edge_bytes, order.tasks.tokenizing_bytes(limits))?;
        logs::show_plan(&blueprint.plan);
        let (metrics, on_step) = Metrics::new(limits);
        anyhow::Ok(Model {
            service: Service::start_in(isolation, &repository, &blueprint, order.tasks, on_step)?,
            id: repository.name().to_owned(),
            commit: repository.commit().map(str::to_owned),
            plan: serde_json::to_value(&blueprint.plan)?,
            metrics,
        })
    };
    // The Hub's client runs a runtime of its own, which it cannot do on a thread of ours.
    let (sender, started) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("load".into()).spawn(|| sender.send(start()).is_ok())?;
    let model = started.await.context("loading the model panicked")??;
    model.service.warm_up().await.context("the model loaded, but cannot generate")?;
    Ok(model)
}

pub fn edge(config: &Config) -> Edge {
    Edge { wanted: config.wanted_bytes(), least: config.least_bytes() }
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
    let admitted = settings.max_concurrent_requests.unwrap_or(USUAL_CONCURRENT_REQUESTS) + waiting;
    let max_connections = settings.max_connections.unwrap_or(admitted + SPARE_CONNECTIONS);
    if max_connections <= admitted {
        return Err(Usage(format!(
            "{} is {max_connections}, but {admitted} requests may run or wait, and a health check \
             needs one more; raise it, or lower --max-concurrent-requests",
            given.origin("max_connections")
        )));
    }
    let service_name = settings.otlp_service_name.clone();
    Ok(Config {
        address: SocketAddr::new(settings.host, settings.port),
        platform,
        api_key: settings.api_key.clone(),
        origins: settings.cors_allow_origin.clone(),
        payload_limit: settings.payload_limit,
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
        collector: settings
            .otlp_endpoint
            .clone()
            .map(|endpoint| Collector { endpoint, service_name }),
    })
}

fn detect_platform(given: &Given) -> Platform {
    let has_variables = given.environment.keys().any(|name| name.starts_with("SAGEMAKER_"));
    if has_variables || Path::new("/opt/ml").exists() {
        Platform::SageMaker
    } else {
        Platform::Other
    }
}
