//! Puts an edge's next key in the place of the one that it has connected with.

use std::time::Duration;

use holdfast_common::backoff::Backoff;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::edge_node::{EdgeNode, Key, patch_spec};
use super::{fleet, is_key_hash};
use crate::apiserver::TIMEOUT;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

async fn attempt(client: &Client, name: &str, old: &Key, next: &str) -> kube::Result<()> {
    let edges = Api::<EdgeNode>::all(client.clone());
    let Some(edge) = edges.get_opt(name).await?.filter(|edge| edge.live_key() == Some(old)) else { return Ok(()) };
    // First, so that the fleet's token knows a revoked device by either key.
    let keys = json!({ "key": fleet::id(&old.sha256), "nextKey": fleet::id(next) });
    match fleet::note(client, &fleet::id(&old.token_sha256), name, keys).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {}
        noted => noted?,
    }
    let key = json!({ "sha256": next, "replace": null });
    patch_spec(&edges, name, edge.resource_version().as_deref(), json!({ "key": key })).await?;
    tracing::info!(edge = name, "an edge has replaced its key");
    Ok(())
}

/// Tries until the `EdgeNode` no longer has `old`. It does nothing unless that is to be replaced, and `next` is a hash.
pub async fn replace(client: &Client, name: &str, old: &Key, next: &str) {
    if !old.is_to_be_replaced() || !is_key_hash(next) {
        return;
    }
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY).with_jitter();
    loop {
        match tokio::time::timeout(TIMEOUT, attempt(client, name, old, next)).await {
            Ok(Ok(())) => return,
            failure => tracing::debug!(edge = name, ?failure, "cannot replace a key"),
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}
