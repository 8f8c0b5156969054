//! A watch that is asked for as a WebSocket: the same events, one in each message.

use base64::prelude::*;
use futures::{SinkExt, StreamExt};
use holdfast_common::relay::{BEARER_PROTOCOL, websocket_protocols};
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::MAX_FRAME_TO_EDGE;
use http::header::{
    CONNECTION, CONTENT_TYPE, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE, WARNING,
};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::io::StreamReader;

use super::options::not_acceptable;
use super::respond::{self, Response};

/// A client has nothing to say but pings.
const MAX_MESSAGE: usize = 1024;

/// Whether the request asks for an upgrade to a WebSocket.
pub fn is_asked_for(head: &Parts) -> bool {
    head.headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Gives the bearer token among the WebSocket's subprotocols, if there is one. A malformed one is a 401.
pub fn token(head: &Parts) -> Option<Result<String, Status>> {
    let encoded = websocket_protocols(&head.headers).find_map(|protocol| protocol.strip_prefix(BEARER_PROTOCOL))?;
    let token = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    Some(token.ok_or_else(Status::unauthorized))
}

/// Accepts the upgrade, and sends the watch's events in the background. `watch` is what a plain request would have got.
pub fn accept(head: &Parts, watch: Response) -> Result<Response, Status> {
    let (Some(key), Some(upgrade)) = (head.headers.get(SEC_WEBSOCKET_KEY), head.extensions.get::<OnUpgrade>()) else {
        return Err(Status::bad_request("a WebSocket needs HTTP/1.1 and a Sec-WebSocket-Key"));
    };
    if !watch.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/json")) {
        return Err(not_acceptable("only application/json is served over a WebSocket"));
    }
    let mut response = respond::empty(StatusCode::SWITCHING_PROTOCOLS);
    *response.extensions_mut() = watch.extensions().clone();
    let headers = response.headers_mut();
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    let protocol = websocket_protocols(&head.headers).find(|protocol| !protocol.starts_with(BEARER_PROTOCOL));
    for (name, value) in
        [(SEC_WEBSOCKET_ACCEPT, Some(&*derive_accept_key(key.as_bytes()))), (SEC_WEBSOCKET_PROTOCOL, protocol)]
    {
        headers.extend(value.and_then(|value| value.parse().ok()).map(|value| (name, value)));
    }
    for warning in watch.headers().get_all(WARNING) {
        headers.append(WARNING, warning.clone());
    }
    tokio::spawn(carry(upgrade.clone(), watch));
    Ok(response)
}

/// The watch keeps its place among those that may be open, which bounds these tasks too.
async fn carry(upgrade: OnUpgrade, watch: Response) -> Option<()> {
    let limits = WebSocketConfig::default().read_buffer_size(MAX_MESSAGE).write_buffer_size(0);
    let limits = limits.max_message_size(Some(MAX_MESSAGE)).max_frame_size(Some(MAX_MESSAGE));
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, Some(limits)).await;
    let lines = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_FRAME_TO_EDGE);
    let mut events = FramedRead::new(StreamReader::new(watch.into_body().into_data_stream()), lines);
    loop {
        tokio::select! {
            event = events.next() => {
                let Some(event) = event else { break };
                let text = [&event.ok()?[..], b"\n"].concat().try_into().ok()?;
                socket.send(Message::Text(text)).await.ok()?;
            }
            heard = socket.next() => {
                heard?.ok()?;
                // A client that pings and does not read must not make the pongs pile up.
                socket.flush().await.ok()?;
            }
        }
    }
    socket.close(Some(CloseFrame { code: CloseCode::Normal, reason: Default::default() })).await.ok()
}
