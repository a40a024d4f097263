//! A Hub on loopback that holds one model, `owner/model`.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use aws_lc_rs::digest::{SHA256, digest};

pub const MODEL: &str = "owner/model";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
}

/// What goes wrong with one request.
pub enum Mishap {
    /// A status and an `X-Error-Code`.
    Status(u16, &'static str),
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// A 429 with this `RateLimit`.
    Limited(&'static str),
    /// The body has the right length, and other bytes.
    Garble,
    /// This runs before the answer.
    Meanwhile(Box<dyn Fn() + Send>),
    IgnoreRange,
    /// The body is longer than the size that was announced.
    Overrun,
    Redirect(String),
}

#[derive(Default)]
pub struct State {
    /// Branches and the commits they point at.
    pub refs: HashMap<String, String>,
    /// By commit and name.
    pub files: HashMap<(String, String), Vec<u8>>,
    /// Each befalls the next request with that method.
    pub mishaps: VecDeque<(&'static str, Mishap)>,
    pub requests: Vec<Request>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read(&stream);
                let answer = shared.lock().unwrap().answer(request);
                stream.write_all(&answer).ok();
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Points `branch` at a new commit, which is `digit` forty times.
    pub fn push(&self, branch: &str, digit: &str, files: &[(&str, &str)]) -> String {
        let commit = digit.repeat(40);
        let mut state = self.state();
        state.refs.insert(branch.replace('/', "%2F"), commit.clone());
        for &(name, text) in files {
            state.files.insert((commit.clone(), name.into()), text.into());
        }
        commit
    }

    pub fn expect(&self, method: &'static str, mishap: Mishap) {
        self.state().mishaps.push_back((method, mishap));
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    /// The files downloaded since the last call.
    pub fn downloads(&self) -> Vec<String> {
        let downloads = self.requests().into_iter().filter(|request| request.method == "GET");
        downloads.map(|request| request.path.rsplit('/').next().unwrap().into()).collect()
    }
}

pub fn etag(body: &[u8]) -> String {
    hex::encode(digest(&SHA256, body))
}

fn read(stream: &TcpStream) -> Request {
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    let words: Vec<_> = first.split(' ').collect();
    let headers = lines.map_while(|line| line.split_once(": ").map(|(a, b)| (a.into(), b.into())));
    Request { method: words[0].into(), path: words[1].into(), headers: headers.collect() }
}

fn head(status: u16, headers: &str, length: usize) -> Vec<u8> {
    let common = "connection: close\r\nretry-after: 0";
    format!("HTTP/1.1 {status} \r\n{common}\r\n{headers}content-length: {length}\r\n\r\n").into()
}

fn refusal(status: u16, code: &str) -> Vec<u8> {
    head(status, &format!("x-error-code: {code}\r\n"), 0)
}

impl State {
    fn answer(&mut self, request: Request) -> Vec<u8> {
        self.requests.push(request.clone());
        let mishap = self.mishaps.pop_front_if(|(method, _)| *method == request.method);
        let mishap = mishap.map(|(_, mishap)| mishap);
        match &mishap {
            Some(Mishap::Status(status, code)) => return refusal(*status, code),
            Some(Mishap::Limited(limit)) => {
                return head(429, &format!("ratelimit: {limit}\r\n"), 0);
            }
            Some(Mishap::Meanwhile(act)) => act(),
            _ => {}
        }
        if request.path.starts_with(&format!("/api/models/{MODEL}/revision/")) {
            let body = br#"{"pipeline_tag": "translation"}"#;
            return [head(200, "", body.len()), body.into()].concat();
        }
        let Some(path) = request.path.strip_prefix(&format!("/{MODEL}/resolve/")) else {
            return refusal(401, "RepoNotFound");
        };
        let (revision, file) = path.split_once('/').unwrap();
        let commit = self.refs.get(revision).map_or(revision, String::as_str);
        let Some(body) = self.files.get(&(commit.into(), file.into())) else {
            let known = self.files.keys().any(|(known, _)| known == commit);
            return refusal(404, if known { "EntryNotFound" } else { "RevisionNotFound" });
        };
        let facts = format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{}\"\r\n", etag(body));
        let range =
            request.headers.get("range").filter(|_| !matches!(mishap, Some(Mishap::IgnoreRange)));
        let from = range.map_or(0, |range| range[6..range.len() - 1].parse().unwrap());
        let sent = match &mishap {
            Some(Mishap::Redirect(to)) => {
                let path = &request.path;
                let size = body.len();
                let headers = format!("{facts}location: {to}{path}\r\nx-linked-size: {size}\r\n");
                return head(302, &headers, 0);
            }
            Some(Mishap::Overrun) => {
                return [&head(200, &facts, 2 * body.len())[..], body, body].concat();
            }
            Some(Mishap::Garble) => {
                return [head(200, &facts, body.len()), vec![b'?'; body.len()]].concat();
            }
            _ if request.method == "HEAD" => 0,
            Some(Mishap::Cut(count)) => *count,
            _ => body.len() - from,
        };
        let head = head(if from > 0 { 206 } else { 200 }, &facts, body.len() - from);
        [&head, &body[from..from + sent]].concat()
    }
}
