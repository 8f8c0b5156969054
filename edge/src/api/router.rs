//! Takes each request to what answers it.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use holdfast_proto::wire::{self, Credential, Reply, Verb, aggregated_name};
use http::header::LOCATION;
use http::request::Parts;
use http::{Method, Request};
use hyper::body::{Body, Incoming};

use super::accept::{DiscoveryShape, negotiate_discovery};
use super::forward::{self, Bodies};
use super::options::{self, not_acceptable};
use super::path::{self, Route};
use super::respond::{self, Response};
use super::{credential, events, guard, leases, read, reviews, websocket, write_options};
use crate::auth::{Caller, Door};
use crate::authz::review::Attributes;
use crate::features::events::{Group, Write};
use crate::features::{Asker, Local};
use crate::metrics::{Metrics, Source};
use crate::pin::Pinned;
use crate::serve::documents::{self, Document, OpenApi};
use crate::serve::report;
use crate::serve::server::Server;
use crate::serve::source::ObjectsPath;

/// Answers some requests on this device that would otherwise be forwarded.
pub trait Shortcut: Send + Sync {
    /// With `None` it is forwarded after all.
    fn answer<'a>(
        &'a self,
        server: &'a Server,
        head: &'a Parts,
        credential: &'a Credential,
    ) -> BoxFuture<'a, Result<Option<Response>, Reply>>;

    /// What it lets a caller do while the link is down.
    fn rights_of(&self, caller: &Caller) -> Vec<Attributes>;
}

pub struct Metaserver {
    server: Arc<Server>,
    local: Arc<Local>,
    shortcut: Option<Arc<dyn Shortcut>>,
    metrics: Metrics,
    pins: Vec<Arc<Pinned>>,
    bodies: Bodies,
}

impl Metaserver {
    pub fn new(
        server: Server,
        local: Arc<Local>,
        shortcut: Option<Arc<dyn Shortcut>>,
        metrics: Metrics,
        pins: Vec<Arc<Pinned>>,
    ) -> Self {
        Self { server: server.into(), local, shortcut, metrics, pins, bodies: Bodies::default() }
    }

    pub(super) async fn handle(self: Arc<Self>, request: Request<Incoming>, door: Door) -> Response {
        let (head, body) = request.into_parts();
        let route = match (&head.method, path::route(head.uri.path())) {
            (&Method::GET, route) | (&Method::HEAD, route @ (Route::Health | Route::Metrics | Route::Status)) => route,
            _ => Route::Other,
        };
        let is_read = matches!(route, Route::Objects(_));
        let mut response = self.route(route, door, &head, body).await.unwrap_or_else(respond::reply);
        // A write has had its effect by now, and no other client may keep the one with a certificate from its answers.
        if head.method == Method::GET && door != Door::Certified {
            response = self.admit(response);
        }
        if is_read {
            self.metrics.count_read(response.extensions().get().copied().unwrap_or(Source::Refused), response.status());
        }
        response
    }

    /// Gives an answer that is in memory as a whole, or a 429 in its place. A stream counts its own pieces.
    fn admit(&self, response: Response) -> Response {
        match self.server.unread.take(response.body().size_hint().lower() as usize) {
            Ok(Some(room)) => respond::holding(response, Arc::new(room)),
            Ok(None) => response,
            Err(full) => respond::reply(full),
        }
    }

    async fn route(&self, route: Route, door: Door, head: &Parts, body: Incoming) -> Result<Response, Reply> {
        let is_websocket = matches!(route, Route::Objects(_) | Route::Other) && websocket::is_asked_for(head);
        if door == Door::Plain {
            guard::check_plain(head, is_websocket)?;
        }
        guard::check(head)?;
        let credential = credential::of(head, door);
        match route {
            Route::Health => Ok(respond::reply(Reply::text(200, "ok"))),
            Route::Metrics if credential == Ok(Credential::EDGE) => Ok(self.metrics()),
            Route::Status if credential == Ok(Credential::EDGE) => Ok(self.status().await),
            Route::Discovery(document) => self.discovery(head, credential?, document).await,
            Route::OpenApi => self.openapi(head, credential?).await,
            Route::Objects(path) => {
                // As at the apiserver, a get or a list leaves the offer of a WebSocket aside.
                let upgrades =
                    is_websocket && options::verb(&path, head.uri.query().unwrap_or_default()) == Verb::Watch;
                let response = self.read(head, credential?, path).await?;
                Ok(if upgrades && response.status().is_success() {
                    websocket::accept(head, response)?
                } else {
                    response
                })
            }
            _ => self.pass_on(head, credential?, body).await,
        }
    }

    async fn read(&self, head: &Parts, credential: Credential, path: ObjectsPath) -> Result<Response, Reply> {
        let request = forward::request(head, credential.clone(), Bytes::new());
        let (Self { server, local, .. }, namespace) = (self, path.namespace.clone());
        let of_leases = leases::answer(server, &local.leases, &path, &request).await.transpose();
        let answer = match (of_leases, Group::of(&path.resource)) {
            (Some(answer), _) => answer,
            (None, Some(group)) => events::answer(server, &local.events, (head, request), path, group).await,
            (None, None) => read::answer(server, request, path, Arc::default()).await,
        };
        self.meet(credential, namespace.as_deref());
        answer
    }

    fn meet(&self, credential: Credential, namespace: Option<&str>) {
        if let Some(caller) = self.server.known(&credential) {
            self.local.meet(Asker { caller, credential }, namespace);
        }
    }

    async fn pass_on(&self, head: &Parts, credential: Credential, body: Incoming) -> Result<Response, Reply> {
        let (body, _room) = self.bodies.read(body).await?;
        if let Some(shortcut) = &self.shortcut
            && let Some(response) = shortcut.answer(&self.server, head, &credential).await?
        {
            return Ok(response);
        }
        let upgrade = forward::upgrade(head);
        let request =
            wire::Request { streamed: upgrade.is_some(), upgrade, ..forward::request(head, credential, body) };
        if reviews::is_review(&request) {
            return reviews::answer(&self.server, request, |caller| self.rights_of(caller)).await.map(respond::reply);
        }
        // No spelling of its path may take a local lease to the cluster.
        if let Route::Objects(path) = path::route_leniently(head.uri.path()) {
            if let Some(response) = leases::answer(&self.server, &self.local.leases, &path, &request).await? {
                return Ok(response);
            }
            let field_validation = write_options::parse(&request, None).map(|options| options.field_validation);
            if let Some(write) = Write::recognize(&path, &request, field_validation) {
                let credential = request.credential.clone().unwrap_or_default();
                let written = self.local.events.write(&self.server, write, request).await;
                self.meet(credential, path.namespace.as_deref());
                return written.map(forward::respond);
            }
        }
        Ok(forward::respond_to(head, self.server.pass_on(request).await?))
    }

    fn rights_of(&self, caller: &Caller) -> Vec<Attributes> {
        let of_shortcut = self.shortcut.iter().flat_map(|shortcut| shortcut.rights_of(caller));
        of_shortcut.chain(self.local.rights_of(caller)).collect()
    }

    fn metrics(&self) -> Response {
        let text = self.metrics.render(report::levels(&self.server.upstream), self.local.events.status());
        respond::reply(Reply { content_type: holdfast_common::metrics::CONTENT_TYPE.into(), ..Reply::text(200, text) })
    }

    async fn status(&self) -> Response {
        let mut status = report::status(&self.server.upstream, self.pins.clone(), self.metrics.store_bytes()).await;
        status.node = self.server.node_status().await;
        (status.local_leases, status.events) = (self.local.leases.status(), self.local.events.status());
        respond::json(serde_json::to_vec(&status).unwrap_or_default())
    }

    async fn discovery(&self, head: &Parts, credential: Credential, document: Document) -> Result<Response, Reply> {
        self.server.identify(&credential).await?;
        let (request, path) = (forward::request(head, credential, Bytes::new()), &document.path);
        let name = match negotiate_discovery(&request.accept, path == "/api" || path == "/apis") {
            Some(DiscoveryShape::Aggregated) => aggregated_name(path),
            None if path != "/version" => {
                return Err(not_acceptable("only application/json is served by this edge").into());
            }
            _ => path.clone(),
        };
        documents::discovery(&self.server.upstream, document, &name, request).await.map(forward::respond)
    }

    async fn openapi(&self, head: &Parts, credential: Credential) -> Result<Response, Reply> {
        self.server.identify(&credential).await?;
        let request = forward::request(head, credential, Bytes::new());
        let OpenApi { reply, location } = documents::openapi(&self.server.upstream, request).await?;
        let mut response = respond::reply(reply);
        if let Some(location) = location.and_then(|location| location.try_into().ok()) {
            response.headers_mut().insert(LOCATION, location);
        }
        Ok(response)
    }
}
