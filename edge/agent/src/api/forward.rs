//! Turns a request into one for the link, and the link's reply into a response.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use holdfast_common::relay;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Credential, MAX_REQUEST_BODY, Reply, Upgrade};
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::respond::{self, Response};
use crate::link::Forwarded;
use crate::metrics::Source;
use crate::serve::upstream::Answer;

/// What the bodies of all requests may add up to. It is below the cloud's limit for one edge.
const BODY_BYTES: usize = 12 << 20;
/// A body up to this size, such as a lease, is always read.
const FREE_BODY: usize = 8 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

fn header(head: &Parts, name: &str) -> String {
    head.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect::<Vec<_>>().join(",")
}

/// Makes the request for the link, with the headers that are forwarded.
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

/// Gives the headers with which a request asks for another protocol, if it does.
pub fn upgrade(head: &Parts) -> Option<Upgrade> {
    let mut upgrade = Upgrade::default();
    upgrade.headers().into_iter().for_each(|(name, value)| *value = header(head, name));
    upgrade.websocket_protocols = relay::public_protocols(&head.headers);
    // Some clients offer HTTP/2 on every request, and go on without it.
    (!["", "h2c"].contains(&&*upgrade.protocol)).then_some(upgrade)
}

/// The room for request bodies in memory, with one permit for each byte.
pub struct Bodies(Semaphore);

impl Default for Bodies {
    fn default() -> Self {
        Self(Semaphore::new(BODY_BYTES))
    }
}

impl Bodies {
    /// Reads a whole body, within the limits of size and time. The permits hold its room until they are dropped.
    pub async fn read(&self, body: Incoming) -> Result<(Bytes, Vec<SemaphorePermit<'_>>), Status> {
        let read = tokio::time::timeout(BODY_TIMEOUT, self.collect(body)).await;
        read.map_err(|_| Status::too_many("the request's body could not be read in time"))?
    }

    /// Room is taken as bytes arrive, so a client that only announces a body keeps no other waiting.
    async fn collect(&self, mut body: Incoming) -> Result<(Bytes, Vec<SemaphorePermit<'_>>), Status> {
        let (mut bytes, mut room, mut paid) = (Vec::new(), Vec::new(), FREE_BODY);
        while bytes.len() as u64 + body.size_hint().lower() <= MAX_REQUEST_BODY as u64 {
            let Some(frame) = body.frame().await else { return Ok((bytes.into(), room)) };
            let frame =
                frame.map_err(|error| Status::bad_request(format!("cannot read the request's body: {error}")))?;
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            while paid < bytes.len() {
                let busy = |_| Status::too_many(format!("this edge holds {BODY_BYTES} bytes of bodies, its limit"));
                room.push(self.0.try_acquire_many(FREE_BODY as u32).map_err(busy)?);
                paid += FREE_BODY;
            }
        }
        Err(Status::too_large(format!("the request's body is over {MAX_REQUEST_BODY} bytes")))
    }
}

/// Makes the response for the edge's own reply, or for a forwarded one.
pub fn respond(answer: Answer<Reply>) -> Response {
    match answer {
        Answer::Own(reply) => respond::reply(reply),
        Answer::Forwarded(forwarded) => stream(forwarded),
    }
}

/// Passes on the reply to a request that may have been upgraded.
pub fn respond_to(head: &Parts, mut reply: Forwarded) -> Response {
    let Some(client) = head.extensions.get::<OnUpgrade>().filter(|_| reply.code == 101) else { return stream(reply) };
    let mut response = respond::empty(StatusCode::SWITCHING_PROTOCOLS);
    add_headers(&mut response, std::mem::take(&mut reply.headers));
    relay::join(client.clone(), reply.into_pipe(), relay::Upgraded::of(response.headers()));
    response
}

/// Passes on a forwarded reply as its body arrives.
pub fn stream(mut reply: Forwarded) -> Response {
    let (code, headers) = (reply.code, std::mem::take(&mut reply.headers));
    let mut response = respond::stream(async_stream::try_stream! {
        while let Some(piece) = reply.next().await.map_err(|why| io::Error::other(why.message()))? {
            yield piece;
        }
    });
    response.extensions_mut().insert(Source::Forwarded);
    *response.status_mut() = respond::status_code(code);
    add_headers(&mut response, headers);
    response
}

fn add_headers(response: &mut Response, headers: Vec<wire::Header>) {
    for header in headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(header.name), HeaderValue::from_maybe_shared(header.value))
        {
            response.headers_mut().append(name, value);
        }
    }
}
