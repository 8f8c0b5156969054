//! Asks the hub what would come of a join, or has it bind the key.

use anyhow::{anyhow, bail};
use holdfast_common::tls;
use holdfast_proto::token::JoinToken;
use holdfast_proto::wire::{Body, Preflight, PreflightResult, Reason};
use rcgen::KeyPair;
use rustls::pki_types::CertificateDer;

use super::dial::{Address, WrongCa};
use super::exchange::exchange;
use super::reconnect_pauses;

const RETRIES: usize = 6;

/// The error for a hub that was reached, and takes neither the token nor the key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

/// The error for a member whose CA is neither the token's, nor one that the hub has ever had.
#[derive(Debug, thiserror::Error)]
#[error("this device has joined another cluster")]
pub struct AnotherCluster;

/// A client for what is asked of the hub before an edge first runs.
pub struct PreflightClient<'a> {
    pub cloud: &'a Address,
    pub node_name: &'a str,
    pub token: &'a JoinToken,
    pub key: &'a KeyPair,
    /// The CA that a member trusts. It takes the place of the token's, which may be an earlier one.
    pub pinned: Option<[u8; 32]>,
}

impl PreflightClient<'_> {
    /// Asks what would come of a join, without using the token up.
    pub async fn ask(&self) -> anyhow::Result<PreflightResult> {
        Ok(self.insist(false).await?.0)
    }

    /// Has the hub bind the key, which uses the token. It gives the hub's CA.
    pub async fn bind(&self) -> anyhow::Result<CertificateDer<'static>> {
        Ok(self.insist(true).await?.1)
    }

    async fn insist(&self, binds: bool) -> anyhow::Result<(PreflightResult, CertificateDer<'static>)> {
        let mut pauses = reconnect_pauses().take(RETRIES);
        loop {
            let refusal = match self.exchange(binds).await.map_err(|error| self.explain(&error))? {
                (Some(Body::PreflightResult(checked)), ca) => return Ok((checked, ca)),
                (Some(Body::Refusal(refusal)), _) => refusal,
                _ => bail!("the hub speaks a protocol that this edge does not"),
            };
            match (refusal.reason(), pauses.next()) {
                (Reason::TryLater, Some(pause)) => tokio::time::sleep(pause).await,
                (Reason::TryLater, None) => bail!("{}; try again later", refusal.message),
                _ => bail!(Refused(refusal.message)),
            }
        }
    }

    fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        match error.is::<WrongCa>() && self.pinned.is_some_and(|pinned| pinned != self.token.ca_hash) {
            true => AnotherCluster.into(),
            false => anyhow!("{error}{}", self.cloud.port_advice()),
        }
    }

    async fn exchange(&self, binds: bool) -> anyhow::Result<(Option<Body>, CertificateDer<'static>)> {
        let tls = tls::edge_config(self.key, self.pinned.unwrap_or(self.token.ca_hash))?;
        let join_secret = self.token.secret.to_vec().into();
        let preflight = Preflight { node_name: self.node_name.into(), join_secret, binds };
        exchange(self.cloud, tls, Body::Preflight(preflight)).await
    }
}
