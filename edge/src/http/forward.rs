//! Requests that only the apiserver can answer.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::{self, Credential, Failure, MAX_REQUEST_BODY, Reply};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::SemaphorePermit;

use super::respond::{self, Response};
use super::{Metaserver, path};
use crate::link::SILENCE;
use crate::metrics::Source;
use crate::replica::input::Command;

/// What the bodies of all requests may add up to. It is below the cloud's limit for one edge.
pub const BODY_BYTES: usize = 12 << 20;
/// A body up to this size, such as a lease, is always read.
const FREE_BODY: usize = 8 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const FETCH_TIMEOUT: Duration = Duration::from_millis(4500);

pub fn header(head: &Parts, name: &str) -> String {
    head.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect::<Vec<_>>().join(",")
}

pub fn request(head: &Parts, credential: Credential, body: Bytes) -> wire::Request {
    let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let mut request = wire::Request {
        credential: Some(credential),
        method: head.method.to_string(),
        target,
        body,
        ..Default::default()
    };
    request.headers().into_iter().for_each(|(name, value)| *value = header(head, name));
    request
}

impl Metaserver {
    pub(super) async fn forward_with_body(
        &self,
        head: &Parts,
        credential: Credential,
        body: Incoming,
    ) -> Result<Response, Reply> {
        let read = tokio::time::timeout(BODY_TIMEOUT, self.read_body(body)).await;
        let (body, _room) = read.map_err(|_| Status::too_many("the request's body could not be read in time"))??;
        if credential == Credential::KUBELET && head.method == Method::POST && path::is_token_request(head.uri.path()) {
            return self.token_request(head, body).await;
        }
        self.forward(request(head, credential, body)).await.map_err(Failure::into_reply)
    }

    /// Room is taken as bytes arrive, so a client that only announces a body keeps no other waiting.
    async fn read_body(&self, mut body: Incoming) -> Result<(Bytes, Vec<SemaphorePermit<'_>>), Status> {
        let (mut bytes, mut room, mut paid) = (Vec::new(), Vec::new(), FREE_BODY);
        while bytes.len() as u64 + body.size_hint().lower() <= MAX_REQUEST_BODY as u64 {
            let Some(frame) = body.frame().await else { return Ok((bytes.into(), room)) };
            let frame =
                frame.map_err(|error| Status::bad_request(format!("cannot read the request's body: {error}")))?;
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            while paid < bytes.len() {
                let busy = |_| Status::too_many(format!("this edge holds {BODY_BYTES} bytes of bodies, its limit"));
                room.push(self.bodies.try_acquire_many(FREE_BODY as u32).map_err(busy)?);
                paid += FREE_BODY;
            }
        }
        Err(Status::too_large(format!("the request's body is over {MAX_REQUEST_BODY} bytes")))
    }

    /// For a request that is safe to give up on, and whose reply the edge itself must read.
    pub(super) async fn fetch(&self, request: wire::Request, limit: usize) -> Result<Reply, Failure> {
        let fetch = async { self.link.forward(request).await?.collect(&self.link, limit).await };
        let reply = tokio::select! {
            reply = tokio::time::timeout(FETCH_TIMEOUT, fetch) => reply.map_err(|_| Failure::unavailable("the cloud does not answer"))?,
            why = self.link.silence(SILENCE) => Err(Failure::unavailable(why)),
        }?;
        match reply.code {
            429 | 500.. => Err(Failure::apiserver_failed(reply)),
            _ => Ok(reply),
        }
    }

    pub(super) async fn forward(&self, request: wire::Request) -> Result<Response, Failure> {
        let token = request.credential.as_ref().and_then(Credential::token).map(|token| sha256(token.as_bytes()));
        let mut reply = match (self.link.forward(request).await, token) {
            (Err(why), Some(token)) if why.code() == 401 => {
                self.replica.carry_out(Command::RetireToken(token)).await;
                return Err(why);
            }
            (reply, _) => reply?,
        };
        let (code, headers) = (reply.code, std::mem::take(&mut reply.headers));
        let mut response = respond::stream(async_stream::try_stream! {
            while let Some(piece) = reply.next().await.map_err(|why| io::Error::other(why.message()))? {
                yield piece;
            }
        });
        response.extensions_mut().insert(Source::Forwarded);
        *response.status_mut() = respond::status_code(code);
        for header in headers {
            if let (Ok(name), Ok(value)) =
                (HeaderName::try_from(header.name), HeaderValue::from_maybe_shared(header.value))
            {
                response.headers_mut().append(name, value);
            }
        }
        Ok(response)
    }
}
