//! One question to the hub, on a connection that carries nothing else.

use std::time::Duration;

use anyhow::{Context, anyhow};
use holdfast_common::connection;
use holdfast_proto::sync::transfer::Peer;
use holdfast_proto::wire::Body;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;

use super::dial::{Address, dial};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Gives the answer, and the hub's current CA.
pub async fn exchange(
    cloud: &Address,
    tls: ClientConfig,
    question: Body,
) -> anyhow::Result<(Option<Body>, CertificateDer<'static>)> {
    let ask = async {
        let (socket, ca) = dial(cloud, tls, |_| {}).await?;
        let (sender, mut receiver, writer) = connection::split(socket, Peer::Cloud, Default::default());
        sender.post(0, question);
        let frame = tokio::select! {
            biased;
            frame = receiver.frame() => frame,
            error = writer.run() => Err(error),
        };
        Ok((frame.context("the hub closed the connection; try again")?.body, ca))
    };
    let late = |_| Err(anyhow!("{cloud} does not answer; check the network and --cloud"));
    tokio::time::timeout(TIMEOUT, ask).await.unwrap_or_else(late)
}
