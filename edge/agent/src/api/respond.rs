//! HTTP responses.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use holdfast_proto::Malformed;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Reply;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WARNING};
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, SizeHint};

use crate::serve::unread;

/// An HTTP response whose body is whole or streamed.
pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Converts a reply's code. One that is invalid or below 200 becomes a 502.
pub fn status_code(code: u32) -> StatusCode {
    let code = u16::try_from(code).ok().filter(|code| *code >= 200).and_then(|code| StatusCode::from_u16(code).ok());
    code.unwrap_or(StatusCode::BAD_GATEWAY)
}

fn with_headers(mut response: Response, content_type: HeaderValue) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}

/// Makes a response without headers or body.
pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// Makes the response for a reply that is in memory as a whole.
pub fn reply(Reply { code, content_type, body, retry_after, warnings }: Reply) -> Response {
    let mut response = Response::new(Full::new(body).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status_code(code);
    if retry_after > 0 {
        response.headers_mut().insert(RETRY_AFTER, retry_after.into());
    }
    add_warnings(&mut response, &warnings);
    with_headers(response, content_type.try_into().unwrap_or(HeaderValue::from_static("application/octet-stream")))
}

/// Makes a 200 with a JSON body.
pub fn json(body: Vec<u8>) -> Response {
    reply(Reply::json(200, body))
}

/// Makes a 200 whose body is streamed. An error in the stream breaks the connection, so that no client takes a part for
/// the whole.
pub fn stream(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    Response::new(StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync())
}

/// Makes a 200 whose body is streamed JSON.
pub fn json_stream(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    with_headers(stream(pieces), HeaderValue::from_static("application/json"))
}

/// Makes the 500 for an object that cannot be rendered.
pub fn unwritable(why: Malformed) -> Status {
    Status::new(500, "InternalError", why.0)
}

/// Adds a `Warning` header for each of these values.
pub fn add_warnings(response: &mut Response, warnings: &[String]) {
    for value in warnings.iter().filter_map(|warning| HeaderValue::try_from(warning).ok()) {
        response.headers_mut().append(WARNING, value);
    }
}

/// Keeps `guard` until the last byte of the body has been sent, or the client is gone.
pub fn holding(response: Response, guard: Arc<impl Send + Sync + 'static>) -> Response {
    response.map(|body| Holding { body, guard }.boxed_unsync())
}

/// Unlike `map_frame`, it keeps the body's size.
struct Holding<G> {
    body: UnsyncBoxBody<Bytes, io::Error>,
    guard: Arc<G>,
}

impl<G: Send + Sync + 'static> Body for Holding<G> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        frame.map_ok(|frame| frame.map_data(|bytes| unread::holding(bytes, self.guard.clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_held_answer_keeps_its_size_and_its_bytes_keep_the_guard() {
        let guard = Arc::new(());
        let mut body = holding(json(vec![0; 100]), guard.clone()).into_body();
        assert_eq!(body.size_hint().exact(), Some(100));
        let frame = body.frame().await;
        drop(body);
        assert_eq!(Arc::strong_count(&guard), 2);
        drop(frame);
        assert_eq!(Arc::strong_count(&guard), 1);
    }
}
