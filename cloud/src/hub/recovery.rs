//! Keeps a sealed device's encrypted data key in its `EdgeNode`, and gives it back when an admin has approved that.

use std::convert::Infallible;
use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_proto::wire::{self, Reason, RecoveryRequest, Refusal};
use serde_json::json;

use super::Hub;
use crate::identity::edge_node::Link;
use crate::identity::recovery::Recovery;
use crate::presence::members::{Seat, check_name};

const FIRST_CHECK: Duration = Duration::from_secs(5);

impl Hub {
    /// Answers a device whose connection has the key with that hash. Without the recovery key it leaves no trace.
    pub(super) async fn recover(&self, request: &RecoveryRequest, key_hash: &str) -> Result<wire::Recovery, Refusal> {
        let name = &request.node_name;
        check_name(name)?;
        let mut edge = self.members.look_up(name).await?;
        let status = edge.as_mut().and_then(|it| it.status.take()).unwrap_or_default();
        let recovery = edge.and_then(|it| it.live_spec().recovery).filter(|it| it.key_sha256 == key_hash);
        let unknown = || Refusal::new(Reason::Revoked, format!("the EdgeNode {name} keeps no data key for this disk"));
        let recovery = recovery.ok_or_else(unknown)?;
        let waits = || Refusal::try_later(format!("an admin must approve it; see `kubectl describe edgenode {name}`"));
        let Some(requested_at) = status.recovery_requested_at() else {
            self.reporter.recovery_requested(name, &request.cause);
            return Err(waits());
        };
        if status.link == Some(Link::Up) {
            return Err(Refusal::try_later(format!("{name} is connected, so this may be a copy of its disk")));
        }
        let answer = recovery.answer(requested_at).ok_or_else(waits)?;
        tracing::warn!(edge = name, "a device is given its data key");
        Ok(answer)
    }

    /// Takes the condition back for an edge that is connected. That ends the use of its approval.
    pub(super) fn forget_recovery_request(&self, name: &str) {
        if self.members.stored(name).is_some_and(|stored| stored.status.recovery_requested_at().is_some()) {
            self.reporter.no_recovery_requested(name);
        }
    }

    /// Keeps what a connected edge has `told` in its `EdgeNode`.
    pub(super) async fn keep_recovery(&self, seat: &Seat, told: Recovery) -> Infallible {
        // The write may fail, or be undone by a restore.
        let mut checks = Backoff::new(FIRST_CHECK, self.recheck_interval.max(FIRST_CHECK)).with_jitter();
        loop {
            if self.members.recovery(&seat.name).is_none_or(|stored| !stored.has(&told))
                && let Err(refusal) = seat.patch_spec(json!({ "recovery": told })).await
            {
                tracing::debug!(error = refusal.message, "cannot store the encrypted data key");
            }
            tokio::time::sleep(checks.pause()).await;
        }
    }
}
