//! Opens the WebSocket: TCP, through a proxy if there is one, then TLS.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use holdfast_common::connection::websocket_config;
use holdfast_common::tls;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_tungstenite::WebSocketStream;
use tower_service::Service;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Stream = tokio_rustls::client::TlsStream<TcpStream>;

/// Where the hub is.
#[derive(Debug, Clone)]
pub struct Address {
    /// With the scheme `https`, which is what proxy settings go by.
    uri: Uri,
    server_name: ServerName<'static>,
    authority: String,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let uri: Uri = text.trim().parse().ok()?;
            let host = uri.host()?;
            let authority = format!("{host}:{}", uri.port_u16().unwrap_or(443));
            let is_plain = uri.scheme_str()? == "wss"
                && [host, &authority].contains(&uri.authority()?.as_str())
                && uri.path() == "/";
            let server_name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok()?;
            is_plain.then_some(Self { uri: format!("https://{authority}").parse().ok()?, server_name, authority })
        };
        parse().ok_or("it must look like wss://HOST:PORT")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "wss://{}", self.authority)
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the server at {0} does not have the CA that this edge trusts; is it the right hub, and does the load balancer pass TLS through?"
)]
pub struct WrongCa(String);

async fn connect(address: &Address) -> anyhow::Result<TcpStream> {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let cause = |error: anyhow::Error| error.root_cause().to_string();
    let Some(proxy) = Matcher::from_env().intercept(&address.uri) else {
        let socket = connector.call(address.uri.clone()).await.map_err(|error| cause(error.into()));
        return socket
            .map(|it| it.into_inner())
            .map_err(|why| anyhow::anyhow!("cannot reach {address} ({why}); check the network and --cloud"));
    };
    anyhow::ensure!(proxy.uri().scheme_str() == Some("http"), "the proxy must be an http:// one; check HTTPS_PROXY");
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let socket = tunnel.call(address.uri.clone()).await.map_err(|error| cause(error.into()));
    socket
        .map(|it| it.into_inner())
        .map_err(|why| anyhow::anyhow!("cannot reach {address} through the proxy ({why}); check HTTPS_PROXY"))
}

/// Gives the socket and the hub's CA, which has been checked.
pub async fn dial(
    address: &Address,
    tls: ClientConfig,
) -> anyhow::Result<(WebSocketStream<Stream>, CertificateDer<'static>)> {
    let handshake = TlsConnector::from(Arc::new(tls)).connect(address.server_name.clone(), connect(address).await?);
    let socket = handshake.await.map_err(|error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(cause) if tls::WRONG_CA == *cause => WrongCa(address.to_string()).into(),
        _ => anyhow::anyhow!("TLS with {address} failed ({error}); check the network and --cloud"),
    })?;
    let ca = socket.get_ref().1.peer_certificates().and_then(<[_]>::last).context("the hub showed no CA")?.clone();
    let upgrade = tokio_tungstenite::client_async_with_config(format!("{address}/"), socket, Some(websocket_config()));
    Ok((upgrade.await.context("the hub did not open a WebSocket")?.0, ca))
}
