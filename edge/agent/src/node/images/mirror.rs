//! The registry on loopback from which containerd pulls. containerd names the real one with `?ns=`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use holdfast_common::process;
use holdfast_proto::images::documents::{Descriptor, MANIFEST};
use holdfast_proto::images::{Digest, ImageName, Version};
use holdfast_proto::wire::Reply;
use holdfast_proto::wire::pulls::Cause;
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::bodies;
use super::downloads::{Downloads, Outcome};
use super::index::Record;
use super::resolver::{Route, resolve};
use super::source::Source;
use super::store::Store;
use crate::api::respond::{self, Response};
use crate::link::Link;
use crate::node::pods::PodView;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD: usize = 64 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);
const REBIND: Duration = Duration::from_secs(5);
/// containerd may still have the manifest of an image that was removed, and then asks for the layers at once.
const RESTORE_PATIENCE: Duration = Duration::from_secs(5);
const BLOB: &str = "application/octet-stream";

/// The mirror.
pub struct Mirror {
    pub store: Arc<Store>,
    pub downloads: Arc<Downloads>,
    pub link: Link,
    pub pods: PodView,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Manifest,
    Blob,
}

/// Splits `/v2/REPOSITORY/manifests/VERSION`, or the same for a blob.
fn split_path(path: &str) -> Option<(&str, Kind, &str)> {
    let mut parts = path.strip_prefix("/v2/")?.rsplitn(3, '/');
    let (version, kind, repository) = (parts.next()?, parts.next()?, parts.next()?);
    let kind = [("manifests", Kind::Manifest), ("blobs", Kind::Blob)].into_iter().find(|(name, _)| *name == kind)?.1;
    Some((repository, kind, version))
}

fn error(status: u32, code: &str, message: impl ToString) -> Response {
    respond::reply(Reply::json(
        status,
        json!({ "errors": [{ "code": code, "message": message.to_string() }] }).to_string().into_bytes(),
    ))
}

fn with_header(mut response: Response, name: impl header::IntoHeaderName, value: impl ToString) -> Response {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        response.headers_mut().insert(name, value);
    }
    response
}

fn challenge(message: &str) -> Response {
    with_header(error(401, "UNAUTHORIZED", message), header::WWW_AUTHENTICATE, r#"Basic realm="holdfast""#)
}

/// containerd answers the registry's own challenge after it has followed this.
fn to_origin(name: &ImageName, kind: Kind) -> Response {
    let scheme = if name.is_on_loopback() { "http" } else { "https" };
    let kind = if kind == Kind::Manifest { "manifests" } else { "blobs" };
    let location = format!("{scheme}://{}/{kind}/{}", name.location(), name.version);
    with_header(respond::empty(StatusCode::TEMPORARY_REDIRECT), header::LOCATION, location)
}

/// Answers with the content of `descriptor` from `offset` on.
fn content(
    descriptor: &Descriptor,
    offset: u64,
    body: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response {
    let Descriptor { media_type, digest, size } = descriptor;
    let mut response = Response::new(StreamBody::new(body.map_ok(Frame::data)).boxed_unsync());
    if offset > 0 {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        response = with_header(response, header::CONTENT_RANGE, format!("bytes {offset}-{}/{size}", size - 1));
    }
    let response =
        with_header(with_header(response, header::CONTENT_TYPE, media_type), "docker-content-digest", digest);
    with_header(response, header::CONTENT_LENGTH, size - offset)
}

/// Gives where a request wants a blob to begin. Any other range gets all of it.
fn offset_in(request: &Parts, size: u64) -> u64 {
    let range = request.headers.get(header::RANGE).and_then(|it| it.to_str().ok());
    range.and_then(|it| it.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()).filter(|&it| it < size).unwrap_or(0)
}

impl Mirror {
    /// Serves for ever. A port that is taken must not keep the agent from running, so it is tried again.
    pub async fn serve(self: Arc<Self>, address: SocketAddr) {
        let mut has_warned = false;
        let listener = loop {
            match process::listen(address, "--mirror-listen") {
                Ok(listener) => break listener,
                Err(error) if !std::mem::replace(&mut has_warned, true) => tracing::warn!("{error:#}"),
                Err(_) => {}
            }
            sleep(REBIND).await;
        };
        self.downloads.address.send_replace(listener.local_addr().ok());
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let mut socket = TimeoutWriter::new(process::accept(&listener).await);
            let Ok(place) = connections.clone().try_acquire_owned() else { continue };
            socket.set_timeout(Some(WRITE_TIMEOUT));
            let mirror = self.clone();
            let handler = service_fn(move |request: http::Request<_>| {
                mirror.clone().answer(request.into_parts().0).map(Ok::<_, Infallible>).boxed()
            });
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD);
            tokio::spawn(http.serve_connection(TokioIo::new(Box::pin(socket)), handler).map(|_| drop(place)));
        }
    }

    async fn answer(self: Arc<Self>, request: Parts) -> Response {
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return error(405, "UNSUPPORTED", "this is a mirror, which takes no pushes");
        }
        let Some((repository, kind, version)) = split_path(request.uri.path()) else {
            let is_ping = request.uri.path() == "/v2/";
            return if is_ping { respond::json(b"{}".into()) } else { error(404, "UNSUPPORTED", "no such path") };
        };
        if let Some(response) = self.of_twin(&request, repository, kind, version) {
            return response;
        }
        let mut parameters = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let Some((_, registry)) = parameters.find(|(name, _)| name == "ns") else {
            return error(404, "NAME_UNKNOWN", "name the registry with ?ns=");
        };
        let separator = if version.contains(':') { '@' } else { ':' };
        let name = match format!("{registry}/{repository}{separator}{version}").parse() {
            Ok(name) => name,
            Err(why) => return error(400, "NAME_INVALID", why),
        };
        let authorization = request.headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        let authorization = authorization.filter(|it| it.starts_with("Basic ")).unwrap_or_default().into();
        let source = Source { link: self.link.clone(), pods: self.pods.clone(), name, authorization };
        // A pull begins with a HEAD of its manifest, and so asks the registry.
        match source.name.version {
            Version::Digest(digest) if kind == Kind::Blob || request.method == Method::GET => {
                self.by_digest(&request, &source, kind, digest).await
            }
            _ if kind == Kind::Blob => error(400, "DIGEST_INVALID", "a blob is named by its digest"),
            _ => self.by_name(&request, &source).await,
        }
    }

    fn of_twin(&self, request: &Parts, repository: &str, kind: Kind, version: &str) -> Option<Response> {
        let (twin, digest) = (self.downloads.twins.get(repository)?, version.parse().ok()?);
        if kind == Kind::Manifest {
            let descriptor = Descriptor { media_type: MANIFEST.into(), digest, size: twin.manifest.len() as u64 };
            return Some(content(&descriptor, 0, stream::iter([Ok(twin.manifest.clone())])));
        }
        let blob = twin.blobs.iter().find(|blob| blob.own == digest)?;
        let (descriptor, offset) =
            (Descriptor { media_type: BLOB.into(), digest, size: blob.size }, offset_in(request, blob.size));
        Some(content(&descriptor, offset, bodies::file(self.store.blobs.path(blob), offset)))
    }

    async fn by_name(&self, request: &Parts, source: &Source) -> Response {
        let record = match resolve(&self.store, source).await {
            Route::Stored(record) => record,
            Route::Origin => return to_origin(&source.name, Kind::Manifest),
            Route::Denied(why) => return challenge(&why),
            Route::NotFound(why) => return error(404, "MANIFEST_UNKNOWN", why),
            Route::Later(why) if why.cause() == Cause::Throttled => {
                return with_header(error(429, "TOOMANYREQUESTS", &why), header::RETRY_AFTER, why.retry_after);
            }
            Route::Later(why) => return error(503, "UNAVAILABLE", why),
        };
        let mut progress = self.downloads.start(&record, source);
        let _ = timeout(RESTORE_PATIENCE, progress.wait_for(|it| it.outcome.is_some() || it.needs_link())).await;
        match request.method {
            Method::HEAD => content(record.image.root(), 0, stream::empty()),
            _ => self.document(&record, record.image.root(), source).await,
        }
    }

    /// Answers from what a pull has begun with.
    async fn by_digest(&self, request: &Parts, source: &Source, kind: Kind, digest: Digest) -> Response {
        let authorization = source.authorization.clone();
        let credentials = self.store.run(move |store| store.fingerprint(&authorization)).await;
        let (record, is_accepted, is_direct) = {
            let (index, name) = (self.store.index.lock(), &source.name);
            let has_it =
                |it: &&Record| it.image.layer(digest).is_some() || it.image.documents().any(|it| it.digest == digest);
            let is_usable = |holds_offline| holds_offline || self.link.why_unusable().is_none();
            let is_direct = index.direct.get(&name.repository()).is_some_and(|it| is_usable(it.holds_offline));
            (index.in_repository(name).find(has_it).cloned(), index.accepts(name, &credentials), is_direct)
        };
        let record = match record {
            Some(record) if is_accepted => record,
            _ if is_direct => return to_origin(&source.name, kind),
            Some(_) => return challenge("the registry has not accepted these credentials"),
            None if kind == Kind::Manifest => return self.by_name(request, source).await,
            None => return error(404, "BLOB_UNKNOWN", "no image that was pulled from this repository has it"),
        };
        match record.image.documents().find(|it| it.digest == digest) {
            Some(document) => self.document(&record, document, source).await,
            None => self.layer(request, &record, digest, source).await,
        }
    }

    async fn document(&self, record: &Record, descriptor: &Descriptor, source: &Source) -> Response {
        let digest = descriptor.digest;
        let Some(document) = self.store.run(move |store| store.blobs.read(digest)).await.map(Bytes::from) else {
            return error(503, "UNAVAILABLE", "it is damaged on this device, and is fetched again with the next pull");
        };
        let descriptor = Descriptor { size: document.len() as u64, ..descriptor.clone() };
        if digest != record.image.manifest.digest {
            return content(&descriptor, 0, stream::iter([Ok(document)]));
        }
        let progress = self.downloads.find(record).unwrap_or_else(|| self.downloads.start(record, source));
        let now = progress.borrow().clone();
        match (&now.outcome, self.link.why_unusable()) {
            (Some(Outcome::Failed(why)), _) => error(503, "UNAVAILABLE", why),
            (None, Some(why)) if now.needs_link() => error(503, "UNAVAILABLE", why),
            _ => content(&descriptor, 0, bodies::held_back(document, progress, self.link.clone())),
        }
    }

    async fn layer(&self, request: &Parts, record: &Record, digest: Digest, source: &Source) -> Response {
        let size = record.image.layer(digest).map_or(0, |layer| layer.blob.size);
        let offset = offset_in(request, size);
        let stored = self.store.run(move |store| store.blobs.find(digest)).await.filter(|blob| blob.is_original());
        let is_downloading = self.downloads.find(record).is_some_and(|it| it.borrow().outcome.is_none());
        let body = match (stored, self.link.why_unusable()) {
            (Some(blob), _) => bodies::file(self.store.blobs.path(&blob), offset).boxed(),
            _ if is_downloading => return error(503, "UNAVAILABLE", "its image is still being downloaded"),
            (None, Some(why)) => return error(503, "UNAVAILABLE", why),
            (None, None) => {
                bodies::passed_through(Source { name: record.name.clone(), ..source.clone() }, digest, offset).boxed()
            }
        };
        content(&Descriptor { media_type: BLOB.into(), digest, size }, offset, body)
    }
}
