//! Passes HTTP on to a server that is connected already, and bytes once the two have agreed on another protocol.

use std::error::Error;
use std::time::Duration;

use holdfast_proto::wire::MAX_DATA;
use http::header::{HOST, SEC_WEBSOCKET_PROTOCOL};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::io::InspectReader;

/// How a client that cannot set headers gives its token.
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
/// How long a client gets to close after its server has. Closing on its unread bytes would take the server's last with them.
const LINGER: Duration = Duration::from_secs(5);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

/// A socket with which `held`, such as a place among those that may be open, ends.
pub fn holding(socket: impl Socket, held: impl Send + Unpin + 'static) -> impl Socket {
    InspectReader::new(socket, move |_| _ = &held)
}

/// The subprotocols that a WebSocket's client offers.
pub fn websocket_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

/// Those, with commas between them, and without a token.
pub fn public_protocols(headers: &HeaderMap) -> String {
    websocket_protocols(headers).filter(|it| !it.starts_with(BEARER_PROTOCOL)).collect::<Vec<_>>().join(",")
}

/// A client's request for another target, without its credentials.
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

/// As [`send`], for a client's request. If the response is a 101, the two are joined once the client has it.
pub async fn pass<B>(mut request: Request<B>, server: impl Socket) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let client = request.extensions_mut().remove::<OnUpgrade>();
    let mut response = send(request, server).await?;
    if let Some(client) = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        join(client, TokioIo::new(hyper::upgrade::on(&mut response).await?));
    }
    Ok(response)
}

/// Splices a client to `server`, once it has been sent the response that upgrades it.
pub fn join(client: OnUpgrade, server: impl Socket) {
    tokio::spawn(async move {
        if let Ok(client) = client.await {
            splice(TokioIo::new(client), server).await;
        }
    });
}

enum Ending {
    /// The reader has closed its direction.
    Closed,
    ReaderFailed,
    WriterFailed,
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Ending {
    let mut buffer = Vec::with_capacity(MAX_DATA);
    loop {
        buffer.clear();
        let ending = match from.read_buf(&mut buffer).await {
            Ok(1..) if to.write_all(&buffer).await.is_ok() && to.flush().await.is_ok() => continue,
            Ok(1..) => return Ending::WriterFailed,
            Ok(0) => Ending::Closed,
            Err(_) => Ending::ReaderFailed,
        };
        let _ = tokio::time::timeout(LINGER, to.shutdown()).await;
        return ending;
    }
}

/// Copies both ways until the server has ended, or the client has failed. A server that takes no more input may still
/// have output, such as an exit code, on its way.
pub async fn splice(client: impl Socket, server: impl Socket) {
    let ((mut from_client, to_client), (from_server, to_server)) = (tokio::io::split(client), tokio::io::split(server));
    let input = async {
        if !matches!(copy(&mut from_client, to_server).await, Ending::ReaderFailed) {
            std::future::pending().await
        }
    };
    let ending = tokio::select! {
        () = input => return,
        ending = copy(from_server, to_client) => ending,
    };
    if !matches!(ending, Ending::WriterFailed) {
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut from_client, &mut tokio::io::sink())).await;
    }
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

    #[tokio::test]
    async fn the_last_output_arrives_although_the_server_takes_no_more_input() {
        let ((mut client, near), (far, mut server)) = (tokio::io::duplex(16), tokio::io::duplex(1024));
        let splicing = tokio::spawn(splice(near, far));
        server.write_all(&[7; 1024]).await.unwrap();
        drop(server);
        client.write_all(b"input").await.unwrap();
        let mut output = Vec::new();
        client.read_to_end(&mut output).await.unwrap();
        assert_eq!(output, [7; 1024]);
        drop(client);
        splicing.await.unwrap();
    }
}
