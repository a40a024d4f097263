//! A container's log in CloudWatch, which has a stream for each instance.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::{Api, Call, Called, Cause, LOGS, MOST_PAGES, printable};
use crate::resource::{Kind, Resource};
use crate::{Error, Interrupts, Name, Result};

const LINES_OF_A_FAILURE: usize = 20;
/// The streams that are read, of those that were written last. A job has as many instances at most.
const MOST_STREAMS: usize = 200;
const PAUSE: Duration = Duration::from_secs(1);

/// What `plimsoll logs` is asked for.
pub struct LogQuery {
    pub name: Name,
    pub lines: usize,
    /// In milliseconds of Unix time.
    pub start: u64,
    pub follows: bool,
}

struct Line {
    time: u64,
    stream: String,
    text: String,
}

struct Log<'a> {
    resource: &'a Resource<'a>,
    start: u64,
    /// Where each stream that has been read goes on.
    ends: BTreeMap<String, Value>,
}

fn group(kind: Kind, name: &Name) -> String {
    match kind {
        Kind::Job => "/aws/sagemaker/TransformJobs".into(),
        _ => format!("/aws/sagemaker/Endpoints/{name}"),
    }
}

fn stream_listing(kind: Kind, name: &Name) -> Call {
    let group = group(kind, name);
    let request = match kind {
        Kind::Job => json!({"logGroupName": group, "logStreamNamePrefix": format!("{name}/")}),
        _ => json!({"logGroupName": group, "orderBy": "LastEventTime", "descending": true}),
    };
    Call::new(&LOGS, "DescribeLogStreams", request)
}

/// SageMaker's reason for a failure is seldom more than "it failed /ping", so this adds the end of
/// the container's log. After an update that began at `update`, only the new instances count.
pub fn failure(resource: &Resource, description: &Value, update: Option<f64>) -> Error {
    let api = resource.api;
    let start =
        (update.or(description["CreationTime"].as_f64()).unwrap_or_default() * 1000.0) as u64;
    let mut log = Log { resource, start, ends: BTreeMap::new() };
    let mut read = || {
        let is_new = |it: &Value| {
            update.is_none()
                || it["firstEventTimestamp"].as_u64().is_none_or(|first| first >= start)
        };
        let streams = if LOGS.is_beside_sagemaker() { log.streams(is_new)? } else { Vec::new() };
        streams.first().map_or(Ok(Vec::new()), |stream| log.last(stream, LINES_OF_A_FAILURE))
    };
    let lines =
        read().inspect_err(|refusal| tracing::warn!("cannot read the container's log: {refusal}"));
    let lines = Vec::from_iter(lines.iter().flatten().map(|line| api.quote(&line.text)));
    lines.iter().for_each(|line| tracing::warn!("the container said: {line}"));
    let last = lines.last().map_or(String::new(), |line| format!(", and ends \"{line}\""));
    let subject = if update.is_some() { "the update of " } else { "" };
    let reason = api.quote(description["FailureReason"].as_str().unwrap_or("no reason"));
    let group = group(resource.kind, &resource.name);
    Error(format!("{subject}{resource} failed: {reason}"))
        .and(format!("Its log is CloudWatch's {group}{last}"))
}

impl LogQuery {
    pub fn preview(&self) -> String {
        let name = &self.name;
        let calls = [Kind::Endpoint.call("Describe", name), stream_listing(Kind::Endpoint, name)];
        format!("{}\n{}\n# Then GetLogEvents, for each stream\n", calls[0], calls[1])
    }

    /// Gives `show` the last lines, and if it follows, each later one, until `show` breaks off, a
    /// signal arrives, or a job ends.
    pub fn read(&self, mut show: impl FnMut(&str) -> ControlFlow<()>) -> Result<()> {
        let api = &Api::new(Vec::new())?;
        let [endpoint, job] = [Kind::Endpoint, Kind::Job].map(|kind| kind.named(api, &self.name));
        // An endpoint's log outlives it, and may be open to someone who may not describe it.
        let exists = |it: &&Resource| it.describe().is_ok_and(|found| found.is_some());
        let found = [&endpoint, &job].into_iter().find(exists);
        let mut log =
            Log { resource: found.unwrap_or(&endpoint), start: self.start, ends: BTreeMap::new() };
        let streams = log.streams(|_| true)?;
        if streams.is_empty() {
            let Self { name, .. } = self;
            let absent = format!(
                "there is no endpoint, job or log named {name} in {}; check the name and --region",
                api.region
            );
            tracing::info!("{} has no log yet", found.ok_or(Error(absent))?);
        }

        let mut lines = Vec::new();
        for stream in &streams {
            lines.extend(log.last(stream, self.lines)?);
            lines.sort_by_key(|line| line.time);
            lines.drain(..lines.len().saturating_sub(self.lines));
        }
        let mut show = |lines: &[Line], has_several: bool| {
            lines.iter().try_for_each(|Line { stream, text, .. }| match has_several {
                true => show(&printable(&format!("[{stream}] {text}"))),
                false => show(&printable(text)),
            })
        };
        if show(&lines, streams.len() > 1).is_break() || !self.follows {
            return Ok(());
        }
        let interrupts = Interrupts::catch()?;
        while interrupts.sleep(PAUSE).is_ok() {
            match log.follow(&mut show) {
                Ok(ControlFlow::Break(())) => break,
                Ok(ControlFlow::Continue(())) => {}
                Err(refusal) if refusal.may_pass() => tracing::warn!("{refusal}; still following"),
                Err(refusal) => return Err(refusal.into()),
            }
        }
        Ok(())
    }
}

impl Log<'_> {
    /// The containers' streams. An endpoint's latest come first.
    fn streams(&self, is_wanted: impl Fn(&Value) -> bool) -> Called<Vec<String>> {
        let Resource { api, kind, name } = self.resource;
        let streams = match api.list(stream_listing(*kind, name), "logStreams", MOST_STREAMS) {
            Err(refusal) if refusal.cause == Cause::Missing => Vec::new(),
            listed => listed?,
        };
        let names =
            streams.iter().filter(|it| is_wanted(it)).filter_map(|it| it["logStreamName"].as_str());
        // SageMaker writes a stream of its own beside the container's.
        Ok(names.filter(|name| !name.ends_with("/data-log")).map(String::from).collect())
    }

    fn page(
        &self,
        stream: &str,
        token: &Value,
        is_forward: bool,
        limit: usize,
    ) -> Called<(Vec<Line>, Value)> {
        let mut request = json!({
            "logGroupName": group(self.resource.kind, &self.resource.name),
            "logStreamName": stream,
            "startTime": self.start,
            "startFromHead": is_forward,
            "limit": limit,
        });
        if token.is_string() {
            request["nextToken"] = token.clone();
        }
        let page = self.resource.api.call(&Call::new(&LOGS, "GetLogEvents", request))?;
        let line = |event: &Value| {
            let text = event["message"].as_str()?.trim_end().into();
            Some(Line {
                time: event["timestamp"].as_u64().unwrap_or(0),
                stream: stream.into(),
                text,
            })
        };
        Ok((page["events"].as_array().into_iter().flatten().filter_map(line).collect(), page))
    }

    /// A page may be short or empty anywhere. Only a token that comes back unchanged marks the end.
    fn last(&mut self, stream: &str, count: usize) -> Called<Vec<Line>> {
        let mut lines = Vec::new();
        let mut token = Value::Null;
        for _ in 0..MOST_PAGES {
            let (earlier, page) = self.page(stream, &token, false, count - lines.len())?;
            self.ends.entry(stream.into()).or_insert_with(|| page["nextForwardToken"].clone());
            lines.splice(..0, earlier);
            let next = &page["nextBackwardToken"];
            if lines.len() >= count || !next.is_string() || *next == token {
                break;
            }
            token = next.clone();
        }
        Ok(lines.split_off(lines.len().saturating_sub(count)))
    }

    /// Shows a page of what is new in each stream. It breaks off once a job's log is complete.
    fn follow(
        &mut self,
        show: &mut impl FnMut(&[Line], bool) -> ControlFlow<()>,
    ) -> Called<ControlFlow<()>> {
        /// The largest page.
        const LIMIT: usize = 10_000;
        let resource = self.resource;
        let runs = |job: Value| ["InProgress", "Stopping"].contains(&resource.status(&job));
        let mut is_complete = resource.kind == Kind::Job && !resource.describe()?.is_some_and(runs);
        let streams = self.streams(|_| true)?;
        for stream in &streams {
            let token = self.ends.get(stream).cloned().unwrap_or_default();
            let (lines, page) = self.page(stream, &token, true, LIMIT)?;
            let next = &page["nextForwardToken"];
            if next.is_string() && *next != token {
                is_complete = false;
                self.ends.insert(stream.clone(), next.clone());
            }
            if show(&lines, streams.len() > 1).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(if is_complete { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}
