//! This node's end of the tunnel: takes the cloud's connections to the kubelet and to pods, and has the Node name the hub.

mod node_status;
mod pod_ports;

use std::sync::Arc;

use holdfast_common::connection::{Pipe, Stream};
use holdfast_common::relay::{self, Socket, Upgraded};
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Body, Failure, PodPort, Response};

pub use self::node_status::NodeStatusController;
pub use self::pod_ports::PodPorts;
use super::kubelet::Kubelet;
use crate::link::Tunnels;

/// Whether the edge lets the cloud reach its kubelet and its pods.
#[derive(Clone, Copy, PartialEq)]
pub enum Consent {
    Given,
    Refused,
}

/// Gives the handler of the tunnel's streams, which carries each to its end or refuses it. The limit of streams
/// bounds its tasks.
pub fn acceptor(kubelet: Arc<Kubelet>, pods: Arc<PodPorts>, consent: Consent) -> Tunnels {
    Box::new(move |stream, pod_port| match consent {
        Consent::Given => _ = tokio::spawn(carry(kubelet.clone(), pods.clone(), pod_port, stream.into())),
        Consent::Refused => {
            stream.reject(Failure::answer(Status::forbidden("its edge refuses the tunnel (--tunnel=false)")))
        }
    })
}

async fn carry(kubelet: Arc<Kubelet>, pods: Arc<PodPorts>, pod_port: Option<PodPort>, stream: Arc<Stream>) {
    let carry = async {
        let (socket, upgraded): (Box<dyn Socket>, _) = match &pod_port {
            Some(pod_port) => (Box::new(pods.connect(pod_port).await?), Upgraded::PLAIN_HTTP),
            None => (Box::new(kubelet.connect().await?), Upgraded::default()),
        };
        stream.send(Body::Response(Response::default())).await?;
        relay::splice(Pipe::new(stream.clone()), socket, upgraded).await;
        Ok(())
    };
    tokio::select! {
        _ = stream.broken() => {}
        end = carry => if let Err(why) = end {
            stream.reject(why);
        },
    }
}
