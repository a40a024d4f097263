//! Keeps other sites' pages out. A browser lets any page post to any address, and a page whose
//! name is pointed at this machine (DNS rebinding) can read the answers too.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};
use wire::{ApiError, Kind};

/// `/ui` and `/docs` send this. A page of another origin would need a preflight for it, which is refused.
const OWN_PAGE: &str = "x-plimsoll-page";
/// Public DNS answers for no name below these, so no web page can be served from one.
const PRIVATE_DOMAINS: [&str; 4] = [".localhost", ".internal", ".svc", ".cluster.local"];
const QUOTED_BYTES: usize = 100;

/// The origins whose pages may call the server.
#[derive(Clone, Debug)]
pub struct Origins(Allowed);

/// The public names under which a server on the loopback interface may be called.
#[derive(Clone, Debug)]
pub struct Hosts(Allowed);

#[derive(Clone, Debug)]
enum Allowed {
    Any,
    Only(Vec<String>),
}

impl Allowed {
    fn parse(list: &str, is_valid: fn(&str) -> bool) -> Option<Self> {
        let list = list.to_lowercase();
        let items = list.split([',', ' ']).map(|item| item.trim_end_matches('/'));
        let items: Vec<_> = items.filter(|&item| !item.is_empty() && item != "none").collect();
        if items.contains(&"*") {
            return Some(Self::Any);
        }
        let read = |item: &str| {
            (item.bytes().all(|byte| byte.is_ascii_graphic()) && is_valid(item))
                .then(|| item.to_owned())
        };
        items.into_iter().map(read).collect::<Option<_>>().map(Self::Only)
    }

    fn has(&self, item: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Only(items) => items.iter().any(|allowed| allowed == item),
        }
    }
}

impl FromStr for Origins {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let allowed = Allowed::parse(list, |origin| origin.contains("://"));
        allowed.map(Self).ok_or("it takes *, none, or origins such as https://example.com")
    }
}

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let allowed = Allowed::parse(list, |name| !name.contains([':', '/', '*']));
        allowed.map(Self).ok_or("it takes *, none, or names without a port, such as example.com")
    }
}

impl Origins {
    pub(crate) fn cors(&self) -> CorsLayer {
        let value = |origin| HeaderValue::try_from(origin).expect("it is printable");
        let origins = match &self.0 {
            Allowed::Any => AllowOrigin::any(),
            Allowed::Only(origins) => AllowOrigin::list(origins.iter().map(value)),
        };
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any)
    }

    fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(origin) = text(headers, "origin") else { return Ok(()) };
        let authority = origin.split_once("://").map(|(_, authority)| authority);
        let is_addressed = |name| {
            let hosts = text(headers, name).unwrap_or_default();
            hosts.split(',').any(|host| Some(host.trim()) == authority)
        };
        // A proxy may have replaced `Host`. No foreign page can set any of the other three.
        let is_own = is_addressed("host")
            || is_addressed("x-forwarded-host")
            || text(headers, "sec-fetch-site").is_some_and(|site| site == "same-origin")
            || headers.contains_key(OWN_PAGE);
        if is_own || self.0.has(&origin) {
            return Ok(());
        }
        Err(forbidden("the request's `Origin` is not allowed", &origin)
            .fix("To let that site's pages call the server, list it in --cors-allow-origin."))
    }
}

impl Hosts {
    fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(host) = text(headers, "host") else { return Ok(()) };
        let name = match host.strip_prefix('[') {
            Some(address) => address.split(']').next(),
            None => host.split(':').next(),
        };
        let name = name.unwrap_or_default().trim_end_matches('.');
        let is_private = name.parse::<IpAddr>().is_ok()
            || !name.contains('.')
            || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain));
        if is_private || self.0.has(name) {
            return Ok(());
        }
        Err(forbidden("the request's `Host` is no name of this machine", name)
            .fix("If a proxy forwards that name, list it in --allow-host."))
    }
}

/// Refuses a request from a page that may not call a server at `address`.
pub fn check(
    request: &Request,
    address: SocketAddr,
    hosts: &Hosts,
    origins: &Origins,
) -> Result<(), ApiError> {
    // A server on another interface is meant to be reached, under names that it cannot know.
    if address.ip().to_canonical().is_loopback() && !is_probe(request) {
        hosts.check(request.headers())?;
    }
    origins.check(request.headers())
}

fn is_probe(request: &Request) -> bool {
    let path = request.uri().path();
    matches!(path, "/ping" | "/health") || (path == "/" && request.method() == Method::GET)
}

fn text(headers: &HeaderMap, name: &str) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
}

fn forbidden(rule: &str, given: &str) -> ApiError {
    let given = &given[..given.floor_char_boundary(QUOTED_BYTES)];
    ApiError::new(Kind::Forbidden, format!("{rule}. Given: {given:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split(';').filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn only_own_and_listed_origins_pass() {
        let origins: Origins = "https://A.example/".parse().unwrap();
        for (lines, passes) in [
            ("host=localhost:8080", true),
            ("host=localhost:8080;origin=http://localhost:8080", true),
            ("host=localhost:8080;origin=https://a.example", true),
            ("host=inner;origin=https://b.example;x-forwarded-host=b.example, inner", true),
            ("host=inner;origin=https://b.example;sec-fetch-site=same-origin", true),
            ("host=inner;origin=http://b.example;x-plimsoll-page=ui", true),
            ("host=localhost:8080;origin=http://localhost:3000;sec-fetch-site=same-site", false),
            ("host=localhost:8080;origin=https://a.example.b.example", false),
            ("host=localhost:8080;origin=http://a.example", false),
            ("host=localhost:8080;origin=null", false),
            ("origin=", false),
        ] {
            assert_eq!(origins.check(&headers(lines)).is_ok(), passes, "{lines}");
        }
    }

    #[test]
    fn only_names_that_no_stranger_can_own_pass() {
        let hosts: Hosts = "api.example".parse().unwrap();
        let passes = |host| hosts.check(&headers(&format!("host={host}"))).is_ok();
        let own = "LocalHost:80 127.0.0.1:80 [::1]:80 10.0.0.7 plimsoll:80 a.localhost \
                   host.docker.internal plimsoll.prod.svc.cluster.local. api.example:443";
        assert_eq!(own.split(' ').find(|host| !passes(*host)), None);
        let foreign = "a.example:80 a.example. localhost.a.example 127.0.0.1.a.example a.notsvc";
        assert_eq!(foreign.split(' ').find(|host| passes(*host)), None);
    }
}
