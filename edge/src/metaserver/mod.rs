//! The metaserver: the Kubernetes API over HTTP. It translates; the rules are the replica's.

mod accept;
mod callers;
mod documents;
mod forward;
mod guard;
mod listen;
mod options;
mod path;
mod read;
mod render;
mod respond;
mod watch;

use std::sync::Arc;

use holdfast_proto::wire::Reply;
use http::request::Parts;
use http::{Method, Request};
use hyper::body::Incoming;
use tokio::sync::Semaphore;

use self::path::Route;
use self::respond::Response;
use crate::link::Link;
use crate::replica::Replica;

pub struct Metaserver {
    replica: Replica,
    link: Link,
    verified: callers::Verified,
    watches: Arc<Semaphore>,
    /// One permit for each KiB of request bodies in memory.
    bodies: Semaphore,
}

impl Metaserver {
    pub fn new(replica: Replica, link: Link) -> Self {
        Self {
            replica,
            link,
            verified: callers::Verified::default(),
            watches: Semaphore::new(watch::MAX_WATCHES).into(),
            bodies: Semaphore::new(forward::BODY_KIBIBYTES),
        }
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        self.route(&head, body).await.unwrap_or_else(respond::reply)
    }

    async fn route(&self, head: &Parts, body: Incoming) -> Result<Response, Reply> {
        guard::check(head)?;
        let credential = callers::credential(head)?;
        let route = if head.method == Method::GET { path::route(head.uri.path()) } else { Route::Other };
        match route {
            Route::Health => Ok(respond::reply(Reply::text(200, "ok"))),
            Route::Discovery(document) => self.discovery(head, credential, document).await,
            Route::OpenApi => self.openapi(head, credential).await,
            Route::Objects(path) => self.read(head, credential, path).await,
            Route::Other => self.forward_with_body(head, credential, body).await,
        }
    }
}
