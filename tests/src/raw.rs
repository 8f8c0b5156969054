//! An edge that is driven frame by frame: the real protocol over real TLS, without a replica.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::{self, Receiver, Sender, websocket_config};
use holdfast_common::tls;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::transfer::Peer;
use holdfast_proto::token::JoinToken;
use holdfast_proto::wire::{Application, Body, Capability, Frame, Hello, Preflight, ReplicaState, Verb};
use rcgen::KeyPair;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_tungstenite::WebSocketStream;
use tokio_util::task::AbortOnDropHandle;

type Stream = tokio_rustls::client::TlsStream<TcpStream>;

#[derive(Clone)]
pub struct Identity {
    pub hello: Hello,
    tls: TlsConnector,
}

impl Identity {
    pub fn new(name: &str, key: &KeyPair, ca_hash: [u8; 32]) -> Self {
        let capabilities = Capability::ours();
        let hello =
            Hello { min_protocol: 1, max_protocol: 1, node_name: name.into(), capabilities, ..Hello::default() };
        Self { hello, tls: Arc::new(tls::edge_config(key, ca_hash).unwrap()).into() }
    }

    /// With a new key.
    pub fn joining(name: &str, token: &str) -> Self {
        let token: JoinToken = token.parse().unwrap();
        let mut identity = Self::new(name, &holdfast_common::tls::generate_key().unwrap(), token.ca_hash);
        identity.hello.join_secret = token.secret.to_vec().into();
        identity
    }

    pub async fn socket(&self, hub: SocketAddr) -> anyhow::Result<WebSocketStream<Stream>> {
        let socket = TcpStream::connect(hub).await?;
        socket.set_nodelay(true)?;
        let socket = self.tls.connect(hub.ip().into(), socket).await?;
        let config = websocket_config().max_write_buffer_size(usize::MAX);
        Ok(tokio_tungstenite::client_async_with_config(format!("wss://{hub}/"), socket, Some(config)).await?.0)
    }

    /// Sends Hello, and leaves the answer to be read.
    pub async fn connect(&self, hub: SocketAddr) -> anyhow::Result<RawEdge> {
        self.open(hub, Body::Hello(self.hello.clone())).await
    }

    async fn open(&self, hub: SocketAddr, first: Body) -> anyhow::Result<RawEdge> {
        let (sender, receiver, writer) = connection::split(self.socket(hub).await?, Peer::Cloud, Default::default());
        sender.post(0, first);
        Ok(RawEdge { sender, receiver, _writer: AbortOnDropHandle::new(tokio::spawn(writer.run())) })
    }

    /// Sends a Preflight in place of Hello, and gives the answer.
    pub async fn preflight(&self, hub: SocketAddr, binds: bool) -> Body {
        let Hello { node_name, join_secret, .. } = self.hello.clone();
        let mut edge = self.open(hub, Body::Preflight(Preflight { node_name, join_secret, binds })).await.unwrap();
        edge.next().await.unwrap().1
    }

    /// Connects, and reads up to discovery.
    pub async fn welcomed(&self, hub: SocketAddr) -> RawEdge {
        let mut edge = self.connect(hub).await.unwrap();
        assert!(matches!(edge.next().await, Some((_, Body::Welcome(_)))));
        assert!(matches!(edge.next().await, Some((_, Body::Discovery(_)))));
        edge
    }
}

pub struct RawEdge {
    pub sender: Sender,
    pub receiver: Receiver<Stream>,
    _writer: AbortOnDropHandle<connection::Error>,
}

impl RawEdge {
    /// Reads a frame, and gives the feed its credit. `None` once the connection has ended.
    pub async fn next(&mut self) -> Option<(u64, Body)> {
        let frame = tokio::time::timeout(Duration::from_secs(60), self.receiver.frame())
            .await
            .expect("the cloud sends nothing");
        let Frame { stream, body } = frame.ok()?;
        let body = body?;
        self.sender.feed_written(body.feed_weight());
        Some((stream, body))
    }
}

/// The numbers of the streams that an edge may open.
pub fn streams() -> impl Iterator<Item = u64> {
    (1..).step_by(2)
}

/// A first Application, as the edge itself.
pub fn application(scope: &Scope, verb: Verb) -> Application {
    let held = Some(ReplicaState::default());
    Application { scope: Some(scope.into()), verb: Some(verb.into()), held, ..Application::default() }
}
