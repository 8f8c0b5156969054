//! This node's end of the tunnel: takes the cloud's connections to the kubelet, and has the Node name the hub.

mod node_status;

use std::sync::Arc;

use holdfast_common::connection::{Pipe, Stream};
use holdfast_common::relay;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Body, Failure, Response};

pub use self::node_status::NodeStatusController;
use super::kubelet::Kubelet;
use crate::link::Tunnels;

/// Whether the edge lets the cloud reach its kubelet.
#[derive(Clone, Copy, PartialEq)]
pub enum Consent {
    Given,
    Refused,
}

/// Gives the handler of the tunnel's streams, which carries each to the kubelet or refuses it. The limit of streams
/// bounds its tasks.
pub fn acceptor(kubelet: Arc<Kubelet>, consent: Consent) -> Tunnels {
    Box::new(move |stream| match consent {
        Consent::Given => _ = tokio::spawn(carry(kubelet.clone(), stream.into())),
        Consent::Refused => {
            stream.reject(Failure::answer(Status::forbidden("its edge refuses the tunnel (--tunnel=false)")))
        }
    })
}

async fn carry(kubelet: Arc<Kubelet>, stream: Arc<Stream>) {
    let carry = async {
        let socket = kubelet.connect().await?;
        stream.send(Body::Response(Response::default())).await?;
        relay::splice(Pipe::new(stream.clone()), socket, relay::Upgraded::default()).await;
        Ok(())
    };
    tokio::select! {
        _ = stream.broken() => {}
        end = carry => if let Err(why) = end {
            stream.reject(why);
        },
    }
}
