//! Connections: accepting them, bounding their number and their patience, and closing them.

mod connections;
mod socket;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub use connections::{Busy, Connection};

use crate::app::{App, Phase};
use crate::config::{BUFFER_BYTES, Config};
use connections::Connections;
use socket::Socket;

/// How soon to look again for a connection to close, when there is no room for another.
const CROWDED_RETRY: Duration = Duration::from_millis(10);
/// What the kernel may hold of a connection's unread input. Linux doubles what it is asked for.
const RECEIVED_BYTES: u32 = 128 << 10;
/// The unsent output at which the kernel takes no more. The rest waits in the answer's lease.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 32 << 10;
/// Files that are not connections: the model's, and the sockets and pipes of child processes.
const OTHER_FILES: usize = 256;

/// Lowers the limits on connections and requests to what the limit on open files has room for.
pub fn fit_open_files(config: &mut Config) {
    // Many systems allow 1,024 open files until asked.
    let files = rlimit::increase_nofile_limit(u64::MAX).map_or(usize::MAX, |limit| limit as usize);
    let room = files - OTHER_FILES.min(files / 2);
    if room >= config.max_connections {
        return;
    }
    tracing::warn!(
        "the limit of {files} open files leaves room for {room} connections, not {}; raise it \
         with `ulimit -n`",
        config.max_connections
    );
    config.max_connections = room;
    // A health check needs a connection that is not at work.
    let admitted = room - room.div_ceil(8);
    config.max_concurrent_requests = config.max_concurrent_requests.min(admitted);
    config.max_queued_requests =
        config.max_queued_requests.min(admitted - config.max_concurrent_requests);
}

pub fn bind(address: std::net::SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    // Connections inherit both. Left alone, the kernel lets each hold megabytes.
    socket.set_recv_buffer_size(RECEIVED_BYTES / 2)?;
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// Serves until the app drains, then until every connection has closed.
pub async fn serve(listener: TcpListener, router: Router, app: Arc<App>) {
    let connections = Connections::new();
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Most likely out of file descriptors.
                make_room(&connections).await;
                continue;
            };
            while connections.len() >= app.config.max_connections {
                make_room(&connections).await;
            }
            tokio::spawn(converse(stream, connections.admit(), router.clone(), Arc::clone(&app)));
        }
    };
    tokio::select! {
        () = accept => {}
        () = app.reached(Phase::Draining) => {}
    }
    drop(listener);
    while connections.len() > 0 {
        tokio::time::sleep(CROWDED_RETRY).await;
    }
}

/// Closes an idle connection, or else waits a little.
async fn make_room(connections: &Connections) {
    if connections.evict_one() {
        // Its own task closes its socket.
        tokio::task::yield_now().await;
    } else {
        tokio::time::sleep(CROWDED_RETRY).await;
    }
}

async fn converse(stream: TcpStream, entry: connections::Entry, router: Router, app: Arc<App>) {
    // A stream's events are small, and each must leave at once.
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(entry.begin_request());
        router.call(request)
    });
    // hyper drops a request's future when its client leaves, and that cancels the work.
    let conversation = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(app.config.idle_timeout)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(Socket::new(stream, app.config.stall_timeout)), service);
    let mut conversation = pin!(conversation);
    let result = tokio::select! {
        result = conversation.as_mut() => result,
        () = entry.evicted() => return,
        () = app.reached(Phase::Draining) => {
            conversation.as_mut().graceful_shutdown();
            conversation.await
        }
    };
    if let Err(error) = result {
        tracing::debug!("a connection ended early: {error}");
    }
}
