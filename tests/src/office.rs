//! A server in the cloud that takes messages, and the way to send it one.

use std::collections::HashSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::api::Api;

/// Makes the request that sends a message to the port 80 of a Service in `default`.
pub fn message(api: &Api, service: &str, body: impl Into<reqwest::Body>) -> reqwest::RequestBuilder {
    let path = format!("/api/v1/namespaces/default/services/{service}:80/proxy/sales");
    api.request(Method::POST, &path).header("prefer", "respond-async").body(body)
}

#[derive(Default)]
pub struct Desk {
    /// Each try, whatever it was answered.
    pub requests: Mutex<Vec<Request<Bytes>>>,
    /// What it answers. A body that begins with `bad` gets 422 in place of a 200.
    pub code: AtomicU16,
    /// How long each answer takes.
    pub delay: Mutex<Duration>,
    at_once: AtomicUsize,
    pub most_at_once: AtomicUsize,
}

impl Desk {
    async fn answer(&self, request: Request<Incoming>) -> Response<String> {
        let (head, body) = request.into_parts();
        let Ok(body) = body.collect().await.map(|it| it.to_bytes()) else { return Response::default() };
        let code = match self.code.load(Ordering::SeqCst) {
            200 if body.starts_with(b"bad") => 422,
            code => code,
        };
        self.requests.lock().push(Request::from_parts(head, body));
        let delay = *self.delay.lock();
        if !delay.is_zero() {
            self.most_at_once.fetch_max(self.at_once.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            tokio::time::sleep(delay).await;
            self.at_once.fetch_sub(1, Ordering::SeqCst);
        }
        Response::builder().status(code).body("noted\x1b[0m\n".into()).unwrap()
    }
}

pub struct Office {
    pub address: SocketAddr,
    pub desk: Arc<Desk>,
    _task: AbortOnDropHandle<()>,
}

impl Office {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, desk) = (listener.local_addr().unwrap(), Arc::new(Desk { code: 200.into(), ..Desk::default() }));
        let of_task = desk.clone();
        let serve = async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, desk) = (TokioIo::new(holdfast_common::process::accept(&listener).await), of_task.clone());
                connections.spawn(async move {
                    let answer = service_fn(async |request| Ok::<_, Infallible>(desk.answer(request).await));
                    hyper::server::conn::http1::Builder::new().serve_connection(socket, answer).await
                });
            }
        };
        Self { address, desk, _task: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }

    pub fn answer_with(&self, code: u16) {
        self.desk.code.store(code, Ordering::SeqCst);
    }

    pub fn count(&self) -> usize {
        self.desk.requests.lock().len()
    }

    /// Gives the bodies in the order of their arrival, without those whose `Idempotency-Key` has come before.
    pub fn bodies(&self) -> Vec<String> {
        let (requests, mut keys) = (self.desk.requests.lock(), HashSet::new());
        let firsts = requests.iter().filter(|it| keys.insert(it.headers()["idempotency-key"].clone()));
        firsts.map(|it| String::from_utf8_lossy(it.body()).into()).collect()
    }
}
