//! HTTP responses.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use holdfast_proto::Malformed;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Reply;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WARNING};
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;

pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

pub fn status_code(code: u32) -> StatusCode {
    let code = u16::try_from(code).ok().filter(|code| *code >= 200).and_then(|code| StatusCode::from_u16(code).ok());
    code.unwrap_or(StatusCode::BAD_GATEWAY)
}

fn with_headers(mut response: Response, content_type: HeaderValue) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

pub fn reply(Reply { code, content_type, body, retry_after, warnings }: Reply) -> Response {
    let mut response = Response::new(Full::new(body).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status_code(code);
    if retry_after > 0 {
        response.headers_mut().insert(RETRY_AFTER, retry_after.into());
    }
    add_warnings(&mut response, &warnings);
    with_headers(response, content_type.try_into().unwrap_or(HeaderValue::from_static("application/octet-stream")))
}

pub fn json(body: Vec<u8>) -> Response {
    reply(Reply::json(200, body))
}

/// An error in the stream breaks the connection, so that no client takes a part for the whole.
pub fn stream(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    Response::new(StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync())
}

pub fn json_stream(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    with_headers(stream(pieces), HeaderValue::from_static("application/json"))
}

pub fn unwritable(why: Malformed) -> Status {
    Status::new(500, "InternalError", why.0)
}

/// `warnings` are the values of headers.
pub fn add_warnings(response: &mut Response, warnings: &[String]) {
    for value in warnings.iter().filter_map(|warning| HeaderValue::try_from(warning).ok()) {
        response.headers_mut().append(WARNING, value);
    }
}

/// Keeps `guard` until the last byte of the body has been sent, or the client is gone.
pub fn holding(response: Response, guard: Arc<impl Send + Sync + 'static>) -> Response {
    struct Held<G> {
        bytes: Bytes,
        _guard: G,
    }
    impl<G> AsRef<[u8]> for Held<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let hold =
        move |frame: Frame<Bytes>| frame.map_data(|bytes| Bytes::from_owner(Held { bytes, _guard: guard.clone() }));
    response.map(|body| body.map_frame(hold).boxed_unsync())
}
