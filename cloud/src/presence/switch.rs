//! Notices that the apiserver's address has been switched to another cluster, such as one restored from a backup.
//!
//! If the old cluster goes on running, no connection to it breaks, and informers would follow it for good. So a replica
//! renews its Lease on a connection that stays open, and reads it back on a new one.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use parking_lot::Mutex;

use crate::apiserver::{ApiServer, TIMEOUT};
use crate::connections::Connections;
use crate::transport::Purpose;

/// A check that the cluster still has the last renewal of this replica's Lease.
pub struct SwitchCheck {
    /// Makes a new connection for each request.
    leases: Api<Lease>,
    connections: Connections,
    /// The last renewal that the cluster has acknowledged.
    renewed: Mutex<Option<Timestamp>>,
}

fn renew_time(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

impl SwitchCheck {
    /// Makes a check that knows of no renewal yet.
    pub fn new(api: &ApiServer, namespace: &str) -> anyhow::Result<Self> {
        let leases = Api::namespaced(api.new_client(Purpose::Watches)?, namespace);
        Ok(Self { leases, connections: api.connections.clone(), renewed: Mutex::default() })
    }

    /// Remembers a renewal that the cluster has acknowledged. `lease` is the reply to a renewal.
    pub fn note_renewal(&self, lease: &Lease) {
        *self.renewed.lock() = renew_time(lease);
    }

    /// Forgets the last renewal, since the Lease was deleted. Another replica has taken this one for dead, as one whose
    /// clock is ahead does. The cluster has lost nothing.
    pub fn note_deletion(&self) {
        *self.renewed.lock() = None;
    }

    /// Closes all connections if the cluster lacks the last renewal. Every informer then lists again.
    pub async fn check(&self, lease_name: &str) {
        let Ok(Ok(stored)) = tokio::time::timeout(TIMEOUT, self.leases.get_opt(lease_name)).await else { return };
        let stored = stored.as_ref().and_then(renew_time);
        if self.renewed.lock().take_if(|renewed| stored < Some(*renewed)).is_some() {
            tracing::warn!(
                "the cluster has lost a write of this replica, so it may be a restored one; connecting anew"
            );
            self.connections.close_all();
        }
    }
}
