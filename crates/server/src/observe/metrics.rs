//! Prometheus metrics, under TGI's names and with its buckets, so that its dashboards work.

use std::sync::Arc;
use std::time::Duration;

use engine::{Limits, Load};
use prometheus::core::Collector;
use prometheus::proto::{LabelPair, MetricFamily};
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    TextEncoder,
};
use tasks::Usage;

use super::log_queue::LogQueue;
use crate::model::Model;

const FAILURES: [&str; 6] =
    ["validation", "overloaded", "generation", "incomplete", "template", "dropped"];
const METHODS: [&str; 2] = ["prefill", "decode"];
/// The last bucket, for a server that has no one limit.
const USUAL_TOKENS: usize = 4096;

/// Each engine of a server takes a clone.
pub trait OnStep: FnMut(&Load, Duration) + Clone + Send + Sync + 'static {}

impl<F: FnMut(&Load, Duration) + Clone + Send + Sync + 'static> OnStep for F {}

pub struct Metrics {
    catalogue: Catalogue,
    requests: IntCounter,
    successes: IntCounter,
    failures: IntCounterVec,
    /// In the order of [`Self::succeeded`].
    histograms: [Histogram; 8],
}

impl Metrics {
    /// Also gives the function that an engine calls after each step. It does not allocate.
    pub fn new(limits: Option<&Limits>) -> (Self, impl OnStep + use<>) {
        let catalogue = Catalogue(Registry::new());
        let seconds = |name, help| catalogue.histogram(name, help, duration_buckets());
        let tokens = |name, help, most: usize| {
            let buckets = (1..=100).map(|step| (most * step) as f64 / 100.0);
            catalogue.histogram(name, help, buckets.collect())
        };
        let (input, total) = limits
            .map_or((USUAL_TOKENS, USUAL_TOKENS), |it| (it.max_input_tokens, it.max_total_tokens));
        let histograms = [
            seconds("tgi_request_duration", "Seconds from arrival to answer"),
            seconds("tgi_request_validation_duration", "Seconds spent checking and tokenizing"),
            seconds("tgi_request_queue_duration", "Seconds spent waiting"),
            seconds("tgi_request_inference_duration", "Seconds spent in the model"),
            seconds("tgi_request_mean_time_per_token_duration", "Seconds per generated token"),
            tokens("tgi_request_input_length", "Input tokens", input),
            tokens("tgi_request_generated_tokens", "Generated tokens", total),
            tokens("tgi_request_max_new_tokens", "Tokens that a request could generate", total),
        ];
        let on_step = observe_steps(&catalogue);
        let metrics = Self {
            requests: catalogue.counter("tgi_request_count", "Requests that have ended"),
            successes: catalogue.counter("tgi_request_success", "Requests answered"),
            failures: catalogue.counters(
                "tgi_request_failure",
                "Requests failed",
                "err",
                &FAILURES,
            ),
            histograms,
            catalogue,
        };
        (metrics, on_step)
    }

    pub(crate) fn succeeded(&self, usage: &Usage, total: Duration) {
        self.requests.inc();
        self.successes.inc();
        let generates = usage.generated_tokens > 0;
        // A request that only tokenizes has not run the model.
        if !generates && usage.inference.is_zero() {
            return;
        }
        let values = [
            Some(total.as_secs_f64()),
            Some(usage.validation.as_secs_f64()),
            Some(usage.queue.as_secs_f64()),
            Some(usage.inference.as_secs_f64()),
            generates.then(|| usage.inference.as_secs_f64() / usage.generated_tokens as f64),
            Some(usage.input_tokens as f64),
            generates.then_some(usage.generated_tokens as f64),
            generates.then_some(usage.max_new_tokens as f64),
        ];
        for (histogram, value) in self.histograms.iter().zip(values) {
            value.into_iter().for_each(|value| histogram.observe(value));
        }
    }

    pub(crate) fn failed(&self, reason: &str) {
        self.requests.inc();
        self.failures.with_label_values(&[reason]).inc();
    }

    /// The counts of requests alone.
    pub(crate) fn of_requests(&self) -> Vec<MetricFamily> {
        [self.requests.collect(), self.failures.collect()].concat()
    }

    /// Everything, with the present load of `models`.
    pub(crate) fn of_models(&self, models: &[Arc<Model>], queued: usize) -> Vec<MetricFamily> {
        let services = || models.iter().filter_map(|model| model.served.service());
        let loads: Vec<_> = services()
            .map(|it| (it.engine.load(), it.model.limits.max_batch_total_tokens))
            .collect();
        let sum = |of: fn(&Load) -> usize| loads.iter().map(|(load, _)| of(load)).sum::<usize>();
        let cached = loads.iter().map(|(load, cache)| cache * load.pages_used / load.pages.max(1));
        let cache = loads.iter().map(|(_, cache)| cache).sum();
        let handlers = || models.iter().filter_map(|model| model.served.handler());
        let for_python: usize = handlers().map(|it| it.waiting()).sum();
        let waiting = queued + for_python + sum(|load| load.waiting);
        let python_alone = models.iter().filter(|model| model.served.service().is_none());
        let in_python: usize =
            python_alone.filter_map(|it| Some(it.served.handler()?.running())).sum();
        let running = in_python + sum(|load| load.running);
        let now = Catalogue(Registry::new());
        for (name, help, value) in [
            ("tgi_queue_size", "Requests that wait", waiting),
            ("tgi_batch_current_size", "Requests that the model is running", running),
            ("tgi_batch_current_max_tokens", "Tokens of cache in use", cached.sum()),
            ("tgi_batch_max_total_tokens", "Tokens of cache", cache),
            ("plimsoll_cache_pages", "Pages of cache", sum(|load| load.pages)),
            ("plimsoll_cache_pages_used", "Pages of cache in use", sum(|load| load.pages_used)),
        ] {
            now.gauge(name, help, value);
        }
        let [reused, drafted, accepted] =
            [sum(|it| it.reused_tokens), sum(|it| it.drafted_tokens), sum(|it| it.accepted_tokens)];
        let deaths: [usize; 2] =
            [services().map(|it| it.engine.deaths()).sum(), handlers().map(|it| it.deaths()).sum()];
        for (name, help, value) in [
            ("plimsoll_reused_tokens", "Tokens that were found in the cache", reused),
            ("plimsoll_drafted_tokens", "Tokens that speculation drafted", drafted),
            ("plimsoll_accepted_tokens", "Drafted tokens that were right", accepted),
            ("plimsoll_engine_deaths", "Times that the engine has died", deaths[0]),
            ("plimsoll_python_deaths", "Times that a Python worker was replaced", deaths[1]),
        ] {
            now.counter(name, help).inc_by(value as u64);
        }
        [self.catalogue.0.gather(), now.0.gather()].concat()
    }
}

/// The families of one model of a roster, with its name as a label, and whether it can answer.
pub fn labelled(mut families: Vec<MetricFamily>, name: &str, is_up: bool) -> Vec<MetricFamily> {
    let now = Catalogue(Registry::new());
    now.gauge("plimsoll_model_up", "Whether the model can answer", is_up.into());
    families.extend(now.0.gather());
    let mut label = LabelPair::default();
    label.set_name("model".into());
    label.set_value(name.into());
    for metric in families.iter_mut().flat_map(MetricFamily::mut_metric) {
        let labels = [label.clone()].into_iter().chain(metric.take_label());
        metric.set_label(labels.collect());
    }
    families
}

/// The text of `/metrics`: these families, and the gauges of the whole server.
pub fn exposition(families: Vec<MetricFamily>, models: usize, held_bytes: usize) -> String {
    let now = Catalogue(Registry::new());
    now.gauge("plimsoll_body_bytes", "Memory held by bodies and answers", held_bytes);
    now.gauge("plimsoll_models", "Models that are loaded", models);
    let dropped = now.counter("plimsoll_dropped_log_lines", "Lines of the log that nobody read");
    dropped.inc_by(LogQueue::get().map_or(0, LogQueue::dropped_lines) as u64);
    // The format allows a name only once.
    let mut merged: Vec<MetricFamily> = Vec::new();
    for mut family in families.into_iter().chain(now.0.gather()) {
        match merged.iter_mut().find(|known| known.name() == family.name()) {
            Some(known) => known.mut_metric().extend(family.take_metric()),
            None => merged.push(family),
        }
    }
    TextEncoder::new().encode_to_string(&merged).expect("every family has a metric")
}

/// A step that holds any prompt counts as `prefill`, and any other as `decode`.
fn observe_steps(catalogue: &Catalogue) -> impl OnStep + use<> {
    let counters = |name, help| catalogue.counters(name, help, "method", &METHODS);
    let counters = [
        counters("tgi_batch_inference_count", "Steps"),
        counters("tgi_batch_inference_success", "Steps that finished"),
    ];
    let timers = ["tgi_batch_inference_duration", "tgi_batch_forward_duration"].map(|name| {
        let options = HistogramOpts::new(name, "Seconds per step").buckets(duration_buckets());
        catalogue.add(HistogramVec::new(options, &["method"]))
    });
    let [prefill, decode] = METHODS.map(|method| {
        let counters = counters.each_ref().map(|family| family.with_label_values(&[method]));
        (counters, timers.each_ref().map(|family| family.with_label_values(&[method])))
    });
    let help = "Steps in which prompts joined running requests";
    let joined = catalogue.counters("tgi_batch_concat", help, "reason", &["chunking"]);
    let joined = joined.with_label_values(&["chunking"]);
    let help = "Requests running in a step that holds a prompt";
    let sizes = (0..=10).map(|power| f64::from(1 << power)).collect();
    let sizes = catalogue.histogram("tgi_batch_next_size", help, sizes);
    let help = "Tokens generated after each sequence's first";
    let (decoded, mut rejected_before) = (catalogue.counter("plimsoll_decoded_tokens", help), 0);
    move |load: &Load, took: Duration| {
        let rejected = load.drafted_tokens.saturating_sub(load.accepted_tokens);
        let wasted = rejected.saturating_sub(std::mem::replace(&mut rejected_before, rejected));
        decoded.inc_by(load.decode_rows.saturating_sub(wasted) as u64);
        if load.prefill_rows + load.decode_rows == 0 {
            return;
        }
        let (counters, timers) = if load.prefill_rows > 0 { &prefill } else { &decode };
        counters.iter().for_each(IntCounter::inc);
        timers.iter().for_each(|timer| timer.observe(took.as_secs_f64()));
        if load.prefill_rows > 0 {
            sizes.observe(load.running.max(1) as f64);
            joined.inc_by((load.decode_rows > 0).into());
        }
    }
}

fn duration_buckets() -> Vec<f64> {
    (1..=35).map(|power| 0.0001 * 1.5f64.powi(power)).collect()
}

struct Catalogue(Registry);

impl Catalogue {
    fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("names and buckets are valid");
        self.0.register(Box::new(metric.clone())).expect("names are distinct");
        metric
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::new(name, help))
    }

    fn gauge(&self, name: &str, help: &str, value: usize) {
        self.add(IntGauge::new(name, help)).set(value as i64);
    }

    /// Each starts at zero, so that a rate sees its first event.
    fn counters(&self, name: &str, help: &str, label: &str, values: &[&str]) -> IntCounterVec {
        let family = self.add(IntCounterVec::new(Opts::new(name, help), &[label]));
        values.iter().for_each(|value| family.with_label_values(&[value]).reset());
        family
    }

    fn histogram(&self, name: &str, help: &str, buckets: Vec<f64>) -> Histogram {
        self.add(Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets)))
    }
}
