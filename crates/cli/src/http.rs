//! `/metrics`, `/healthz`, `/readyz` and `/status`. Nothing here changes anything.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::daemon::Parts;

const MOST_CONNECTIONS: usize = 64;
const LONGEST_HEAD: usize = 16 << 10;
const HEAD_WITHIN: Duration = Duration::from_secs(5);
const EXCHANGE_WITHIN: Duration = Duration::from_secs(30);
const TEXT: &str = "text/plain; charset=utf-8";

async fn answer(
    parts: &Parts,
    request: Request<Incoming>,
) -> hyper::http::Result<Response<String>> {
    let service = &parts.service;
    let text = |status, text: &str| (status, TEXT, text.to_owned());
    let (status, content_type, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD")
        }
        "/metrics" => {
            (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", parts.metrics().await)
        }
        "/status" => (
            StatusCode::OK,
            "application/json",
            serde_json::to_string_pretty(&parts.status().await).unwrap_or_default(),
        ),
        "/healthz" if service.is_healthy() => text(StatusCode::OK, "ok"),
        "/healthz" => text(StatusCode::SERVICE_UNAVAILABLE, "no progress within health.timeout"),
        "/readyz" => {
            let standing = *service.standing().borrow();

            text(
                if standing.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
                &standing.name(),
            )
        }
        _ => text(StatusCode::NOT_FOUND, "there are /metrics, /healthz, /readyz and /status"),
    };
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, content_type)
        .header(ALLOW, "GET, HEAD")
        .body(body)
}

pub(crate) async fn serve(listener: TcpListener, parts: Arc<Parts>) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely there are no file descriptors left.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let parts = parts.clone();
        connections.spawn(tokio::time::timeout(EXCHANGE_WITHIN, async move {
            let mut server = http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_WITHIN)
                .max_buf_size(LONGEST_HEAD)
                .keep_alive(false);
            server
                .serve_connection(
                    TokioIo::new(socket),
                    service_fn(|request| answer(&parts, request)),
                )
                .await
        }));
    }
}
