//! Stands where a kubelet would, and notes what reaches it. The test `node` has real ones.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use holdfast_common::tls::{self, Authority};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

type Body = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

pub struct Kubelet {
    pub address: SocketAddr,
    /// The head of each, as text.
    requests: Arc<Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

/// An upgrade is echoed. Any other request gets the node's name and its target, and with `follow` no end.
fn answer(node: &str, mut request: Request<Incoming>) -> http::Result<Response<Body>> {
    let body =
        |pieces: stream::BoxStream<'static, Bytes>| StreamBody::new(pieces.map(|it| Ok(Frame::data(it))).boxed());
    if let Some(protocol) = request.headers().get("upgrade").cloned() {
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(hyper::upgrade::on(&mut request).await.ok()?));
            tokio::io::copy(&mut from, &mut to).await.ok()?;
            to.shutdown().await.ok()
        });
        let response = Response::builder().status(101).header("connection", "Upgrade").header("upgrade", protocol);
        return response.body(body(stream::empty().boxed()));
    }
    let first = stream::iter([format!("{node} {}", request.uri()).into()]);
    let noise = holdfast_tests::objects::random_hex(&mut fastrand::Rng::with_seed(1), 16 << 10);
    let count = if request.uri().query().is_some_and(|it| it.contains("follow")) { usize::MAX } else { 0 };
    Response::builder().body(body(first.chain(stream::repeat(Bytes::from(noise)).take(count)).boxed()))
}

impl Kubelet {
    pub async fn start(node: &'static str) -> Self {
        let listener = TcpListener::bind(holdfast_tests::process::free_address()).await.unwrap();
        let tls =
            tokio_rustls::TlsAcceptor::from(Arc::new(tls::hub_config(&Authority::generate("own").unwrap()).unwrap()));
        let (address, requests) = (listener.local_addr().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let noted = requests.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (handshake, noted) = (tls.accept(holdfast_common::process::accept(&listener).await), noted.clone());
                let service = hyper::service::service_fn(move |request: Request<Incoming>| {
                    noted.lock().push(format!("{} {} {:?}", request.method(), request.uri(), request.headers()));
                    std::future::ready(answer(node, request))
                });
                connections.spawn(async move {
                    let socket = TokioIo::new(handshake.await.ok()?);
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(socket, service)
                        .with_upgrades()
                        .await
                        .ok()
                });
            }
        });
        Self { address, requests, _task: AbortOnDropHandle::new(task) }
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock())
    }
}
