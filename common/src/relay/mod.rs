//! Passes HTTP on to a server that is connected already, and bytes once the two have agreed on another protocol.

mod frames;
mod splice;
pub mod tcp;

use std::error::Error;
use std::sync::LazyLock;
use std::time::Duration;

use http::header::{HOST, SEC_WEBSOCKET_PROTOCOL};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::splice::splice_until;
pub use self::splice::{Upgraded, splice};

/// The start of the subprotocol in which a client that cannot set headers gives its token.
pub const BEARER_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
/// None of them says who asks.
const PASSED_HEADERS: [&str; 11] = [
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "range",
    "sec-websocket-key",
    "sec-websocket-version",
    "upgrade",
    "user-agent",
    "x-stream-protocol-version",
];

/// How long a process that stops waits for its clients to take their last bytes.
const FAREWELL: Duration = Duration::from_secs(2);

/// All that this process has joined, and what ends them.
static SESSIONS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);
static STOP: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// A connection that bytes can be read from and written to.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

/// Ties `held`, such as a place among those that may be open, to a socket, so that the two end together.
pub fn holding(socket: impl Socket, held: impl Send + Unpin + 'static) -> impl Socket {
    InspectReader::new(socket, move |_| _ = &held)
}

/// Gives the subprotocols that a WebSocket's client offers.
pub fn websocket_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

/// Gives the offered subprotocols, with commas between them, and without a token.
pub fn public_protocols(headers: &HeaderMap) -> String {
    websocket_protocols(headers).filter(|it| !it.starts_with(BEARER_PROTOCOL)).collect::<Vec<_>>().join(",")
}

/// Copies a client's request for another target, without its credentials.
pub fn anonymous<B>(head: &Parts, target: Uri, body: B) -> Request<B> {
    let mut request = Request::new(body);
    (*request.method_mut(), *request.uri_mut()) = (head.method.clone(), target);
    if let Some(upgrade) = head.extensions.get::<OnUpgrade>() {
        request.extensions_mut().insert(upgrade.clone());
    }
    let headers = request.headers_mut();
    let passed = head.headers.iter().filter(|(name, _)| PASSED_HEADERS.contains(&name.as_str()));
    headers.extend(passed.map(|(name, value)| (name.clone(), value.clone())));
    headers.insert(HOST, HeaderValue::from_static("localhost"));
    if let Some(protocols) = HeaderValue::try_from(public_protocols(&head.headers)).ok().filter(|it| !it.is_empty()) {
        headers.insert(SEC_WEBSOCKET_PROTOCOL, protocols);
    }
    request
}

/// Sends one request. The connection lasts for as long as the response's body, or what it was upgraded to.
pub async fn send<B>(request: Request<B>, server: impl Socket) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}

/// Sends a client's request, as [`send`] does. If the response is a 101, the two are joined once the client has it.
pub async fn pass<B>(mut request: Request<B>, server: impl Socket) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let client = request.extensions_mut().remove::<OnUpgrade>();
    let mut response = send(request, server).await?;
    if let Some(client) = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let server = TokioIo::new(hyper::upgrade::on(&mut response).await?);
        join(client, server, Upgraded::of(response.headers()));
    }
    Ok(response)
}

/// Splices a client to `server`, once it has been sent the response that upgrades it.
pub fn join(client: OnUpgrade, server: impl Socket, upgraded: Upgraded) {
    SESSIONS.spawn(async move {
        if let Ok(client) = client.await {
            splice_until(TokioIo::new(client), server, upgraded, STOP.child_token()).await;
        }
    });
}

/// Ends all joined sessions, for a process that is about to exit. A client of `exec` would take a socket that merely
/// closes for success.
pub async fn end_sessions() {
    STOP.cancel();
    SESSIONS.close();
    let _ = tokio::time::timeout(FAREWELL, SESSIONS.wait()).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_credentials_are_passed_on() {
        let request = Request::get("/a").header("authorization", "Bearer secret").header("cookie", "secret");
        let request = request.header("x-remote-user", "secret").header("upgrade", "websocket");
        let request = request.header(SEC_WEBSOCKET_PROTOCOL, format!("{BEARER_PROTOCOL}secret, v4.channel.k8s.io"));
        let passed = anonymous(&request.body(()).unwrap().into_parts().0, Uri::from_static("/b"), ());
        let headers: Vec<_> = passed.headers().iter().map(|(name, value)| format!("{name}: {value:?}")).collect();
        assert_eq!(
            headers,
            [r#"upgrade: "websocket""#, r#"host: "localhost""#, r#"sec-websocket-protocol: "v4.channel.k8s.io""#]
        );
    }
}
