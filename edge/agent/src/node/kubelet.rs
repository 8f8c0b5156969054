//! The way to this device's kubelet. It leads to one port on loopback, whoever asks, and only if the kubelet has that.
//!
//! Any process can take the port while the kubelet is down, and the kubelet's certificate is one that it has made
//! itself. So a key that is new on the port is challenged: the edge makes a request as a user that has never been seen.
//! The kubelet asks the edge what that user may do, and shows its client certificate for that. No other process can.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use holdfast_common::relay::{self, Socket};
use holdfast_common::tls::{self, Authority};
use holdfast_proto::wire::{Credential, Failure, Reply};
use parking_lot::Mutex;
use prost::Message;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::client::TlsStream;

use super::certificates::Client;
use crate::api::ApiRequest;

/// With a challenge, if one is due. The hub waits for 5 s.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const CHALLENGE_PATH: &str = "/healthz/ping";
const ALLOWED: &str =
    r#"{"kind":"SubjectAccessReview","apiVersion":"authorization.k8s.io/v1","status":{"allowed":true}}"#;

#[derive(Message, Deserialize)]
struct Review {
    #[prost(message, required, tag = "2")]
    spec: Spec,
}

#[derive(Message, Deserialize)]
struct Spec {
    #[prost(string, tag = "3")]
    user: String,
}

/// A hash of a server's public key.
type Key = String;

struct Challenge {
    user: String,
    is_met: bool,
}

/// The client of this device's kubelet.
pub struct Kubelet {
    address: SocketAddr,
    ca: Arc<Authority>,
    client: Client,
    /// The last that has met a challenge.
    key: Mutex<Option<Key>>,
    challenge: Mutex<Option<Challenge>>,
    /// One challenge is open at a time.
    turn: Semaphore,
}

impl Kubelet {
    /// Makes a client for a port on loopback. It does not connect yet.
    pub fn new(port: u16, ca: Arc<Authority>) -> anyhow::Result<Self> {
        Ok(Self {
            address: (Ipv4Addr::LOCALHOST, port).into(),
            client: Client::new(&ca)?,
            ca,
            key: Mutex::default(),
            challenge: Mutex::default(),
            turn: Semaphore::new(1),
        })
    }

    /// Opens a TLS connection, and makes sure that the kubelet is at its other end.
    pub async fn connect(&self) -> Result<impl Socket + use<>, Failure> {
        let connect = async {
            let (socket, key) = self.dial(&self.client).await?;
            anyhow::Ok(self.is_kubelets(&key).await?.then_some(socket))
        };
        let address = self.address;
        match tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(Some(socket)) => Ok(socket),
            Ok(None) => Err(Failure::unavailable(format!(
                "what listens at {address} is not the kubelet, or lacks the settings of `holdfast-edge kubelet-config`"
            ))),
            Err(error) => Err(Failure::unavailable(format!("its kubelet does not answer at {address} ({error})"))),
        }
    }

    async fn dial(&self, client: &Client) -> anyhow::Result<(TlsStream<TcpStream>, Key)> {
        let socket = TcpStream::connect(self.address).await?;
        socket.set_nodelay(true)?;
        let socket = client.tls.connect(self.address.ip().into(), socket).await?;
        let certificate = socket.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let key = tls::key_hash(certificate.context("it shows no certificate")?)?;
        Ok((socket, key))
    }

    async fn is_kubelets(&self, key: &Key) -> anyhow::Result<bool> {
        let is_known = || self.key.lock().as_ref() == Some(key);
        if !is_known() {
            let _turn = self.turn.acquire().await?;
            if !is_known() {
                self.challenge().await?;
            }
        }
        Ok(is_known())
    }

    /// Notes the key of whatever listens now, if that is the kubelet.
    async fn challenge(&self) -> anyhow::Result<()> {
        let client = Client::new(&self.ca)?;
        let (socket, key) = self.dial(&client).await?;
        *self.challenge.lock() = Some(Challenge { user: client.user, is_met: false });
        let request = http::Request::get(CHALLENGE_PATH).header("host", "localhost").body(String::new())?;
        relay::send(request, socket).await?;
        if self.challenge.lock().take().is_some_and(|challenge| challenge.is_met) {
            *self.key.lock() = Some(key);
        }
        Ok(())
    }

    /// Answers the kubelet's review of the edge's own client. `None` for any other request. The kubelet asks the
    /// cluster what its client may do. If that is the edge, the real caller has been checked.
    pub fn answer_review(&self, request: &ApiRequest<'_>) -> Option<Reply> {
        let is_review = request.info.is_collection("authorization.k8s.io", "subjectaccessreviews");
        if *request.wire.acts_as() != Credential::KUBELET || !is_review {
            return None;
        }
        let Review { spec } = crate::objects::peek(&request.wire.body)?;
        match self.challenge.lock().as_mut() {
            Some(challenge) if challenge.user == spec.user => challenge.is_met = true,
            _ if spec.user == self.client.user => {}
            _ => return None,
        }
        Some(Reply::json(201, ALLOWED))
    }
}
