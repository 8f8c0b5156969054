//! Passes a request on to the apiserver as its caller, and streams the reply back.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use holdfast_common::connection::{Pipe, Stream};
use holdfast_common::relay::{self, Upgraded};
use holdfast_proto::api::path::may_escape;
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::delta;
use holdfast_proto::wire::{
    Body, Data, ECHO_HEADER, Failure, Header, MAX_DATA, MAX_REQUEST_BODY, Request, Response, Upgrade,
};
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper_util::rt::TokioIo;

use crate::apiserver::{self, Actor, ApiServer, Lost};

/// The apiserver gives up on a request after a minute.
const HEAD_TIMEOUT: Duration = Duration::from_secs(70);
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// A reply that takes longer after its head is a live stream, and is passed on as it comes.
const ECHO_PATIENCE: Duration = Duration::from_millis(500);
const DROPPED_HEADERS: [&str; 10] = [
    ECHO_HEADER,
    "audit-id",
    "connection",
    "content-length",
    "date",
    "keep-alive",
    "transfer-encoding",
    "upgrade",
    "x-kubernetes-pf-flowschema-uid",
    "x-kubernetes-pf-prioritylevel-uid",
];

/// The way of one request from an edge to the apiserver.
pub struct Forward {
    pub api: ApiServer,
    pub actor: Actor,
    /// The request's body, if the reply may be a delta against it.
    pub echo_base: Option<Bytes>,
}

impl Forward {
    /// Sends the request, and passes its reply or its upgraded connection on to `stream`.
    pub async fn run(self, request: Request, stream: &Arc<Stream>) -> Result<(), Failure> {
        let is_read = request.is_read();
        let open = || self.open(request.clone());
        // A read's refusal withdraws a grant. A write is never sent twice.
        let response = if is_read { self.api.confirmed(open).await } else { open().await }?;
        drop(request);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return carry_upgraded(response, stream).await;
        }
        let (head, mut body) = response.into_parts();
        let headers = head.headers.iter().filter(|(name, _)| !DROPPED_HEADERS.contains(&name.as_str()));
        let mut head =
            Response { code: head.status.as_u16().into(), headers: headers.map(header).collect(), data: None };
        // A reply of known length is no live stream, so its head can wait and share a frame with its start.
        let mut wait = body.size_hint().exact().is_some();
        let mut pending = Bytes::new();
        if let Some(base) = &self.echo_base {
            let mut read = BytesMut::new();
            let is_whole = read_whole(&mut body, &mut read).await.map_err(|lost| explain(lost, is_read))?;
            pending = read.freeze();
            if is_whole {
                head.headers.push(Header { name: ECHO_HEADER.into(), value: Bytes::new() });
                body = kube::client::Body::empty();
                pending = delta::encode(base, &pending);
            }
        }
        let mut head = Some(head);
        loop {
            if wait && pending.is_empty() {
                let Some(frame) = body.frame().await else {
                    return send(stream, head, Data { last: true, ..Data::default() }).await;
                };
                let frame = frame.map_err(|error| explain(Lost::MaybeSent(error.to_string()), is_read))?;
                pending = frame.into_data().unwrap_or_default();
            }
            wait = true;
            let bytes = pending.split_to(pending.len().min(MAX_DATA));
            let last = pending.is_empty() && body.is_end_stream();
            send(stream, head.take(), Data { bytes, last }).await?;
            if last {
                return Ok(());
            }
        }
    }

    async fn open(&self, mut request: Request) -> Result<http::Response<kube::client::Body>, Failure> {
        let refuse = |why| Failure::answer(Status::bad_request(why));
        let target = checked_target(&request.target)
            .ok_or_else(|| refuse("the path must be absolute, without . or .. in it"))?;
        if !["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"].contains(&request.method.as_str()) {
            return Err(refuse("the method is not one that the apiserver has"));
        }
        let mut builder = http::Request::builder().method(request.method.as_str()).uri(target);
        let mut upgrade = request.upgrade.take();
        if upgrade.is_some() {
            builder = builder.header("connection", "Upgrade");
        }
        let headers = request.headers().into_iter().chain(upgrade.iter_mut().flat_map(Upgrade::headers));
        for (name, value) in headers.filter(|(_, value)| !value.is_empty()) {
            builder = builder.header(name, value.as_str());
        }
        let is_read = request.is_read();
        let sent = apiserver::within(HEAD_TIMEOUT, self.api.send(&self.actor, builder, request.body)).await;
        let response = sent.map_err(|lost| explain(lost, is_read))?;
        if matches!(response.status().as_u16(), 401 | 403) {
            let reply = apiserver::within(apiserver::TIMEOUT, apiserver::collect(response)).await?;
            return Err(apiserver::reject(&self.actor, reply));
        }
        Ok(response)
    }
}

/// False if it is too large or too slow. `read` then has its start.
async fn read_whole(body: &mut kube::client::Body, read: &mut BytesMut) -> Result<bool, Lost> {
    let to_the_end = async {
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Lost::MaybeSent(error.to_string()))?;
            read.extend_from_slice(&frame.into_data().unwrap_or_default());
            if read.len() > MAX_REQUEST_BODY {
                return Ok(false);
            }
        }
        Ok(true)
    };
    tokio::time::timeout(ECHO_PATIENCE, to_the_end).await.unwrap_or(Ok(false))
}

fn header((name, value): (&HeaderName, &HeaderValue)) -> Header {
    Header { name: name.to_string(), value: value.as_bytes().to_vec().into() }
}

async fn carry_upgraded(response: http::Response<kube::client::Body>, stream: &Arc<Stream>) -> Result<(), Failure> {
    let head = Response { code: 101, headers: response.headers().iter().map(header).collect(), data: None };
    let upgraded = hyper::upgrade::on(response).await.map_err(|error| Lost::MaybeSent(error.to_string()))?;
    stream.send(Body::Response(head)).await?;
    relay::splice(Pipe::new(stream.clone()), TokioIo::new(upgraded), Upgraded::default()).await;
    Ok(())
}

async fn send(stream: &Stream, head: Option<Response>, data: Data) -> Result<(), Failure> {
    let body = match head {
        Some(head) => Body::Response(Response { data: Some(data), ..head }),
        None => Body::Data(data),
    };
    let stalled = |_| Failure::limit("the client stopped reading");
    tokio::time::timeout(STALL_TIMEOUT, stream.has_credit(&body)).await.map_err(stalled)??;
    stream.send(body).await?;
    Ok(())
}

fn explain(lost: Lost, is_read: bool) -> Failure {
    match lost {
        Lost::MaybeSent(why) if !is_read => Failure::outcome_unknown(&why),
        lost => lost.into(),
    }
}

/// Parses a target, if its path is absolute and has no `.` or `..` in it. The target is appended to the apiserver's
/// URL, which may have a path of its own to stay inside.
pub fn checked_target(target: &str) -> Option<PathAndQuery> {
    let parsed: PathAndQuery = target.parse().ok()?;
    (target.starts_with('/') && !may_escape(parsed.path())).then_some(parsed)
}

#[cfg(test)]
mod tests {
    use super::checked_target;

    #[test]
    fn a_target_cannot_leave_the_apiserver() {
        for target in [
            "",
            "*",
            "api",
            "?a",
            "//localhost/",
            "https://localhost/",
            "/a/../b",
            "/a/%2e%2E/b",
            "/a%2f..%2fb",
            "/a b",
            "/a\r\nb: c",
        ] {
            assert_eq!(checked_target(target), None, "{target}");
        }
        for target in ["/", "/api/v1/namespaces/a/configmaps/a..b?x=../y"] {
            assert_eq!(checked_target(target).unwrap(), target);
        }
    }
}
