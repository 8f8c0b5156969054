//! The metaserver: the Kubernetes API over HTTP. It translates; the rules are the replica's.

mod accept;
mod callers;
mod documents;
mod forward;
mod guard;
mod list;
mod listen;
mod options;
mod path;
mod read;
mod render;
mod report;
mod respond;
mod rewrite;
mod token_request;
mod watch;
mod websocket;

use std::sync::Arc;

use holdfast_proto::wire::{Credential, Reply, Verb};
use http::request::Parts;
use http::{Method, Request};
use hyper::body::Incoming;
use tokio::sync::Semaphore;

use self::path::Route;
use self::respond::Response;
use crate::auth::Door;
use crate::link::Link;
use crate::metrics::{Metrics, Source};
use crate::pin::Pinned;
use crate::replica::Replica;

pub use self::rewrite::LocalApi;

pub struct Metaserver {
    replica: Replica,
    link: Link,
    metrics: Metrics,
    pins: Vec<Arc<Pinned>>,
    local_api: Option<Arc<LocalApi>>,
    verified: callers::Verified,
    watches: Arc<Semaphore>,
    /// One permit for each byte of request bodies in memory.
    bodies: Semaphore,
}

impl Metaserver {
    pub fn new(
        replica: Replica,
        link: Link,
        metrics: Metrics,
        pins: Vec<Arc<Pinned>>,
        local_api: Option<LocalApi>,
    ) -> Self {
        Self {
            replica,
            link,
            metrics,
            pins,
            local_api: local_api.map(Arc::new),
            verified: callers::Verified::default(),
            watches: Semaphore::new(watch::MAX_WATCHES).into(),
            bodies: Semaphore::new(forward::BODY_BYTES),
        }
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>, door: Door) -> Response {
        let (head, body) = request.into_parts();
        let route = match (&head.method, path::route(head.uri.path())) {
            (&Method::GET, route) | (&Method::HEAD, route @ (Route::Health | Route::Metrics | Route::Status)) => route,
            _ => Route::Other,
        };
        let is_read = matches!(route, Route::Objects(_));
        let response = self.route(route, door, &head, body).await.unwrap_or_else(respond::reply);
        if is_read {
            self.metrics.count_read(response.extensions().get().copied().unwrap_or(Source::Refused), response.status());
        }
        response
    }

    async fn route(
        self: &Arc<Self>,
        route: Route,
        door: Door,
        head: &Parts,
        body: Incoming,
    ) -> Result<Response, Reply> {
        let is_websocket = matches!(route, Route::Objects(_)) && websocket::is_asked_for(head);
        if door == Door::Plain {
            guard::check_plain(head, is_websocket)?;
        }
        guard::check(head, is_websocket)?;
        let credential = callers::credential(head, door);
        match route {
            Route::Health => Ok(respond::reply(Reply::text(200, "ok"))),
            Route::Metrics if credential == Ok(Credential::EDGE) => Ok(self.render_metrics()),
            Route::Status if credential == Ok(Credential::EDGE) => Ok(self.status().await),
            Route::Discovery(document) => self.discovery(head, credential?, document).await,
            Route::OpenApi => self.openapi(head, credential?).await,
            // As at the apiserver, a get or a list leaves the offer of a WebSocket aside.
            Route::Objects(path)
                if is_websocket && options::verb(&path, head.uri.query().unwrap_or_default()) == Verb::Watch =>
            {
                let watch = self.read(head, credential?, path).await?;
                Ok(if watch.status().is_success() { websocket::accept(head, watch)? } else { watch })
            }
            Route::Objects(path) => self.read(head, credential?, path).await,
            _ => self.forward_with_body(head, credential?, body).await,
        }
    }
}
