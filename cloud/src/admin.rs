//! The admin listener: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::Response;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::metrics::Metrics;

const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

/// The server of the probes and the metrics.
pub struct Admin {
    ready: AtomicBool,
    metrics: Arc<Metrics>,
}

impl Admin {
    /// Makes one that is not ready yet.
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { ready: AtomicBool::new(false), metrics }
    }

    /// Sets what `/readyz` answers.
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    /// Answers one request on each connection, for ever.
    pub async fn serve(self: &Arc<Self>, listener: &TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let socket = holdfast_common::process::accept(listener).await;
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                // Whoever holds this many must not keep the kubelet's probes out.
                connections.shutdown().await;
            }
            let admin = self.clone();
            let service =
                hyper::service::service_fn(move |request| std::future::ready(admin.answer(request.uri().path())));
            let connection = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            connections.spawn(tokio::time::timeout(CONNECTION_TIME, connection));
        }
    }

    fn answer(&self, path: &str) -> http::Result<Response<String>> {
        let response = Response::builder();
        match path {
            "/healthz" => response.body("ok\n".into()),
            "/readyz" if self.ready.load(Ordering::Relaxed) => response.body("ok\n".into()),
            "/readyz" => response.status(503).body("starting or draining\n".into()),
            "/metrics" => response
                .header("content-type", holdfast_common::metrics::CONTENT_TYPE)
                .body(holdfast_common::metrics::render(&self.metrics.registry)),
            _ => response.status(404).body("not found\n".into()),
        }
    }
}
