//! The HTTP server: SageMaker's, the toolkit's, TGI's and OpenAI's protocols onto a
//! [`Model`], or onto each of several.
//!
//! A request meets these in turn. Each bounds something, and the protocols themselves are in `wire`.
//!
//! | Stage | Module | Bounds |
//! |---|---|---|
//! | Connection | `net` | How many, how long idle, how slow a reader |
//! | Headers | `cross_site` | Which web pages may call |
//! | Body | `upload`, `exchange` | How large, how slow, and the bytes that all requests hold |
//! | Model | `hints`, `roster` | Which of several it is for |
//! | Queue | `admission` | How many requests run, and how many wait |
//! | Reply | `respond`, `sse` | The deadline |

mod adapters;
mod admission;
mod app;
mod config;
mod cross_site;
mod error;
mod exchange;
mod fingerprint;
mod hints;
mod info;
mod lock;
mod model;
mod models;
mod net;
mod observe;
mod pieces;
mod registry;
mod respond;
mod roster;
mod routes;
mod sagemaker;
mod sse;
mod ui;
mod upload;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use engine::JointPlan;
use handler::Served;
use tasks::Budget;
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub use admission::Places;
pub use config::{BatchStrategy, Config, Platform, TooLittleMemory};
pub use cross_site::{Hosts, Origins};
pub use fingerprint::Fingerprint;
pub use model::{Footprint, Model};
pub use observe::{Collector, LogQueue, Metrics, OnStep, OtlpProtocol};
pub use registry::{LoadError, Loader};
pub use reqwest::Url;
pub use roster::Listed;
pub use ui::{CostPoint, cost_picture, picture};

use app::{App, Phase};
use registry::{LAST_WORDS, Registry};
use roster::Roster;

/// A listening server. It needs a multi-threaded tokio runtime, which may have one worker.
pub struct Server {
    app: Arc<App>,
    address: SocketAddr,
    serving: JoinHandle<()>,
}

impl Server {
    /// Opens the port. Until [`Self::open`], health checks and requests get 503.
    pub fn listen(mut config: Config) -> std::io::Result<Self> {
        let listener = net::bind(config.address)?;
        let address = listener.local_addr()?;
        net::fit_open_files(&mut config);
        let app = Arc::new(App::new(config));
        let serving = tokio::spawn(net::serve(listener, routes::router(&app), Arc::clone(&app)));
        Ok(Self { app, address, serving })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts answering.
    pub fn open(&self, model: Model, metrics: Metrics) -> Result<(), TooLittleMemory> {
        self.app.open_one(model, metrics)
    }

    /// The same with no model, for `loader` to add them. Their requests all draw on `budget`, and
    /// may go on for `grace` when their model is unloaded.
    pub fn open_registry(
        &self,
        loader: impl Loader,
        budget: Arc<Budget>,
        grace: Duration,
        metrics: Metrics,
    ) -> Result<(), TooLittleMemory> {
        self.app.open_many(Registry::new(Box::new(loader), grace), budget, metrics)
    }

    /// The same for the models of a joint plan, each with its own queue. Their requests all draw on
    /// `budget`.
    pub fn open_roster(
        &self,
        models: Vec<Listed>,
        plan: JointPlan,
        budget: Arc<Budget>,
    ) -> Result<(), TooLittleMemory> {
        self.app.open_roster(Roster::new(models, plan), budget)
    }

    /// What serves each model that is loaded now.
    pub fn served(&self) -> Vec<Served> {
        let models = self.app.loaded().map(|ready| ready.models.all()).unwrap_or_default();
        models.iter().map(|model| model.served.clone()).collect()
    }

    /// Closes the port and lets requests finish. Those that outlast `grace` get a 503.
    pub async fn drain(mut self, grace: Duration) {
        self.app.enter(Phase::Draining);
        if timeout(grace, &mut self.serving).await.is_err() {
            self.app.enter(Phase::Stopping);
            let _ = timeout(LAST_WORDS, self.serving).await;
        }
        if let Some(exporter) = &self.app.exporter {
            exporter.linger().await;
        }
    }
}
