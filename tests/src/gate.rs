//! An HTTP proxy in front of the real apiserver, which can spoil chosen requests.

use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};
use http::request::Parts;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::api::Api;

#[derive(Clone)]
pub enum Action {
    Pass,
    Hang,
    /// The request goes on once the token is cancelled.
    Hold(CancellationToken),
    /// As an apiserver does that is overloaded.
    Throttle,
    /// The request reaches the apiserver with a token that it does not know.
    SpoilToken,
    /// The request reaches the apiserver, and then the connection breaks.
    LoseReply,
    /// The same, after the reply's head.
    LoseBody,
    /// The lines of the reply come this far apart.
    Drip(std::time::Duration),
    /// The reply's body is changed.
    Edit(Arc<dyn Fn(Bytes) -> Bytes + Send + Sync>),
}

type Rule = Box<dyn Fn(&Parts) -> Action + Send>;
type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

struct Shared {
    apiserver: Api,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<String>>,
}

pub struct Gate {
    pub base: String,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Gate {
    pub async fn to(apiserver: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let rule: Rule = Box::new(|_| Action::Pass);
        let shared =
            Arc::new(Shared { apiserver: Api::new(apiserver.into()), rule: rule.into(), requests: Mutex::default() });
        let (base, gate) = (format!("http://{}", listener.local_addr().unwrap()), shared.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, gate) = (holdfast_common::process::accept(&listener).await, gate.clone());
                let service = hyper::service::service_fn(move |request| gate.clone().handle(request));
                connections
                    .spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { base, shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, rule: impl Fn(&Parts) -> Action + Send + 'static) {
        *self.shared.rule.lock() = Box::new(rule);
    }

    /// How many requests so far had `part` in their method and target.
    pub fn count(&self, part: &str) -> usize {
        self.shared.requests.lock().iter().filter(|line| line.contains(part)).count()
    }
}

impl Shared {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        self.requests.lock().push(format!("{} {}", head.method, head.uri));
        let action = self.rule.lock()(&head);
        match &action {
            Action::Hang => std::future::pending().await,
            Action::Hold(release) => release.cancelled().await,
            Action::Throttle => {
                let body =
                    Full::from("Too many requests, please try again later.\n").map_err(Into::into).boxed_unsync();
                return Ok(Response::builder().status(429).header("retry-after", "1").body(body)?);
            }
            Action::SpoilToken => _ = head.headers.insert("authorization", "Bearer expired".parse()?),
            Action::Pass | Action::LoseReply | Action::LoseBody | Action::Drip(_) | Action::Edit(_) => {}
        }
        let request = self.apiserver.request(head.method, &head.uri.to_string()).headers(head.headers);
        let reply = request.body(body.collect().await?.to_bytes()).send().await?;
        anyhow::ensure!(!matches!(action, Action::LoseReply), "the reply is lost");
        let mut response = Response::builder().status(reply.status());
        response.headers_mut().unwrap().extend(reply.headers().clone());
        if matches!(action, Action::LoseBody) {
            let broken = futures::stream::once(async {
                tokio::task::yield_now().await;
                Err(anyhow::anyhow!("the body is lost"))
            });
            return Ok(response.body(StreamBody::new(broken).boxed_unsync())?);
        }
        if let Action::Drip(gap) = action {
            let split = |piece: Bytes| {
                let lines: Vec<_> =
                    piece.split_inclusive(|&byte| byte == b'\n').map(|it| piece.slice_ref(it)).collect();
                futures::stream::iter(lines).map(anyhow::Ok)
            };
            let lines = reply.bytes_stream().err_into::<anyhow::Error>().map_ok(split).try_flatten();
            let slowly = lines.and_then(move |line| tokio::time::sleep(gap).map(|()| Ok(Frame::data(line))));
            return Ok(response.body(StreamBody::new(slowly).boxed_unsync())?);
        }
        if let Action::Edit(edit) = action {
            response.headers_mut().unwrap().remove("content-length");
            return Ok(response.body(Full::from(edit(reply.bytes().await?)).map_err(Into::into).boxed_unsync())?);
        }
        Ok(response.body(StreamBody::new(reply.bytes_stream().map_ok(Frame::data).err_into()).boxed_unsync())?)
    }
}
