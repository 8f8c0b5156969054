//! The way to this device's kubelet. It leads to one port on loopback, whoever asks.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::relay::Socket;
use holdfast_proto::wire::{Credential, Failure, Reply, Request};
use prost::Message;
use rustls::ClientConfig;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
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

pub struct Kubelet {
    address: SocketAddr,
    /// The name in the edge's certificate. It is new at each start, so no user of the cluster has it.
    user: String,
    tls: TlsConnector,
}

impl Kubelet {
    pub fn new(port: u16, user: String, tls: ClientConfig) -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, port).into(), user, tls: Arc::new(tls).into() }
    }

    pub async fn connect(&self) -> Result<impl Socket + use<>, Failure> {
        let connect = async {
            let socket = TcpStream::connect(self.address).await?;
            socket.set_nodelay(true)?;
            self.tls.connect(self.address.ip().into(), socket).await
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|late| Err(late.into()));
        connected
            .map_err(|error| Failure::unavailable(format!("its kubelet does not answer at {} ({error})", self.address)))
    }

    /// The kubelet asks the cluster what its client may do. If that is the edge, the real caller has been checked.
    pub fn answer_review(&self, request: &Request) -> Option<Reply> {
        if request.credential != Some(Credential::KUBELET) || request.split_target().0 != REVIEWS {
            return None;
        }
        let Review { spec } = crate::objects::peek(&request.body)?;
        (spec.user == self.user).then(|| Reply::json(201, ALLOWED))
    }
}
