//! What each route allocates at its peak, against what it leased. A forgotten lease fails this.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use handler::{Runner, Served, Serving};
use peak_alloc::PeakAlloc;
use plimsoll_server::{Config, Metrics, Model, Platform, Server};
use serde_json::{Value, json};
use tasks::{Isolation, Service, Settings};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// What the plan sets aside and no request leases: a connection's buffers, the tokenizer's work on
/// a short text, and the engine's copies of its jobs. Each case leases over twice as much.
const UNLEASED_BYTES: usize = 256 << 10;
const JSON: &str = "application/json";

struct Case {
    path: &'static str,
    content_type: &'static str,
    accept: &'static str,
    body: String,
}

fn case(path: &'static str, body: Value) -> Case {
    Case { path, content_type: JSON, accept: JSON, body: body.to_string() }
}

fn invoke(inputs: Value, parameters: Value) -> Case {
    case("/invocations", json!({"inputs": inputs, "parameters": parameters}))
}

fn config() -> Config {
    let long = Duration::from_secs(300);
    Config {
        address: "127.0.0.1:0".parse().unwrap(),
        platform: Platform::Other,
        api_key: None,
        origins: "none".parse().unwrap(),
        hosts: "none".parse().unwrap(),
        payload_limit: None,
        edge_bytes: None,
        max_concurrent_requests: 8,
        max_queued_requests: 0,
        max_connections: 16,
        max_client_batch_size: Some(64),
        deadline: long,
        stream_deadline: long,
        idle_timeout: long,
        stall_timeout: long,
        batch_strategy: None,
        max_concurrent_transforms: None,
        compute_type: None,
        collector: None,
        is_tei: false,
    }
}

/// Reads the answer and throws it away, so that the client allocates nothing.
fn send(address: SocketAddr, request: &str) {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    let mut start = [0; 300];
    socket.read_exact(&mut start).unwrap();
    assert!(start.starts_with(b"HTTP/1.1 200"), "{}", std::io::read_to_string(socket).unwrap());
    std::io::copy(&mut socket, &mut std::io::sink()).unwrap();
}

/// Serves a checkpoint of `tests/fixtures`, and gives what is wrong.
fn faults(folder: &str, task: &str, cases: Vec<Case>) -> Vec<String> {
    let model = format!("{}/../../tests/fixtures/{folder}", env!("CARGO_MANIFEST_DIR"));
    let repository =
        store::Repository::open(&store::Source { model, ..Default::default() }).unwrap();
    let settings = Settings { task: Some(task.into()), ..Settings::default() };
    let mut options = engine::Options {
        purpose: settings.purpose(&repository),
        threads: Some(1),
        ..Default::default()
    };
    options.requested.edge_bytes = Some(256 << 20);
    options.requested.max_batch_size = Some(4);
    let blueprint = engine::prepare(repository.config(), &options).unwrap();
    let service =
        Service::start(Isolation::Thread, &repository, &blueprint, settings, |_, _| {}).unwrap();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let _context = runtime.enter();
    let server = Server::listen(config()).unwrap();
    let footprint = plimsoll_server::Footprint { planned_bytes: usize::MAX, ..Default::default() };
    let serving = Serving { script: None, runner: Runner::Engine };
    let model = Model {
        served: Served::Engine(service.clone()),
        serving,
        id: folder.into(),
        commit: None,
        plan: None,
        parameters: Default::default(),
        footprint,
        fingerprint: plimsoll_server::Fingerprint::new(String::new),
    };
    server.open(model, Metrics::new(None).0).unwrap();
    runtime.block_on(tasks::warm_up(&service)).unwrap();

    let check = |Case { path, content_type, accept, body }| {
        let request = format!(
            "POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-type: {content_type}\r\naccept: {accept}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        service.budget.take_peak();
        HEAP.reset_peak_usage();
        let before = HEAP.current_usage();
        send(server.address(), &request);
        let allocated = HEAP.peak_usage().saturating_sub(before);
        let leased = service.budget.take_peak();
        let line = format!(
            "{task} at {path}, {content_type} to {accept}: allocated {allocated}, leased {leased}"
        );
        println!("{line}");
        (allocated > leased + UNLEASED_BYTES || leased < 2 * UNLEASED_BYTES).then_some(line)
    };
    cases.into_iter().filter_map(check).collect()
}

/// One test, since the allocator counts for the whole process.
/// The test has its own `main`, so that templates run in a helper process as they do in a server.
fn main() {
    engine::helper::host::<tasks::TextWork>();
    no_route_allocates_more_than_it_leased();
}

fn no_route_allocates_more_than_it_leased() {
    let words = "a.1, ".repeat(8);
    let padding = "x".repeat(1 << 20);
    let scored =
        json!({"max_new_tokens": 40, "min_new_tokens": 40, "details": true, "top_n_tokens": 5});
    let chat = json!([{"role": "user", "content": "a", "name": padding}]);
    let line = json!({"inputs": "a", "parameters": scored}).to_string() + "\n";
    let generating = vec![
        invoke(json!(vec!["a"; 40]), scored.clone()),
        Case { accept: "text/csv", ..invoke(json!(vec!["a"; 40]), scored.clone()) },
        Case {
            content_type: "application/jsonlines",
            body: line.repeat(40),
            ..invoke(json!(0), json!(0))
        },
        case("/generate", json!({"inputs": "a", "other": vec![0; 20_000]})),
        case("/generate_stream", json!({"inputs": "a", "other": padding})),
        case("/tokenize", json!({"inputs": "a", "other": padding})),
        case("/chat_tokenize", json!({"messages": chat})),
        case("/vertex", json!({"instances": [{"inputs": "a", "other": padding}]})),
        case("/v1/chat/completions", json!({"messages": chat, "max_tokens": 2})),
        case(
            "/v1/completions",
            json!({"prompt": vec![&words; 30], "max_tokens": 9, "echo": true, "logprobs": 5}),
        ),
    ];
    let features = || invoke(json!(vec![&words; 100]), json!({}));
    let column = format!("inputs\n{}", format!("{words}\n").repeat(100));
    let encoding = vec![
        features(),
        Case { accept: "application/x-npy", ..features() },
        Case { accept: "text/csv", ..features() },
        Case { content_type: "text/csv", body: column, ..features() },
        case("/v1/embeddings", json!({"input": vec!["a"; 1500]})),
    ];
    let entities = || invoke(json!(vec![&words; 100]), json!({"ignore_labels": []}));
    let question = json!({"question": "a", "context": words.repeat(3)});
    let faults = [
        faults("tiny/llama-2", "text-generation", generating),
        faults("tasks/bert", "feature-extraction", encoding),
        faults("tasks/bert", "ner", vec![entities(), Case { accept: "text/csv", ..entities() }]),
        faults(
            "tasks/bert",
            "fill-mask",
            vec![invoke(json!("[MASK] ".repeat(30)), json!({"top_k": 60}))],
        ),
        faults(
            "tasks/bert-qa",
            "question-answering",
            vec![invoke(json!(vec![question; 4]), json!({"top_k": 1000}))],
        ),
    ];
    assert_eq!(faults.concat(), [""; 0]);
}
