//! Where the other replicas are. Each keeps a Lease that has its address.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;

use crate::apiserver::TIMEOUT;
use crate::transport;

const LABEL: &str = "holdfast.io/replica";
/// One that has not renewed its Lease for this long is taken for dead.
const LASTS: SignedDuration = SignedDuration::from_secs(60);
const RELIST_PAUSE: Duration = Duration::from_secs(1);

pub struct Replicas {
    leases: Api<Lease>,
    /// Of this replica's Lease.
    name: String,
    address: SocketAddr,
    /// By the name of their Lease, with its last renewal.
    others: Mutex<HashMap<String, (SocketAddr, Timestamp)>>,
}

impl Replicas {
    pub fn new(client: Client, namespace: &str, address: SocketAddr) -> Self {
        let name = format!("holdfast-replica-{:016x}", fastrand::u64(..));
        Self { leases: Api::namespaced(client, namespace), name, address, others: Mutex::default() }
    }

    pub fn others(&self) -> Vec<SocketAddr> {
        let mut addresses: Vec<_> = self.others.lock().values().map(|(address, _)| *address).collect();
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| *address != self.address);
        addresses
    }

    pub async fn follow(self: Arc<Self>) {
        let mut events = transport::follow(self.leases.clone(), Config::default().labels(LABEL), RELIST_PAUSE);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(lease) | Event::InitApply(lease)) => {
                    let spec = lease.spec.as_ref();
                    let entry = spec
                        .and_then(|it| Some((it.holder_identity.as_ref()?.parse().ok()?, it.renew_time.as_ref()?.0)));
                    self.others.lock().extend(entry.map(|entry| (lease.name_any(), entry)));
                }
                Ok(Event::Delete(lease)) => _ = self.others.lock().remove(&lease.name_any()),
                Ok(Event::Init | Event::InitDone) => {}
                Err(error) => tracing::debug!(%error, "cannot watch the replicas' Leases"),
            }
        }
    }

    /// Renews this replica's Lease, and deletes those of the dead.
    pub async fn renew(&self) -> anyhow::Result<()> {
        let now = Timestamp::now();
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": { "name": self.name, "labels": { LABEL: "true" } },
            "spec": { "holderIdentity": self.address, "renewTime": format!("{now:.6}"), "leaseDurationSeconds": LASTS.as_secs() },
        });
        let (manager, lease) = (PatchParams::apply("holdfast-cloud").force(), Patch::Apply(lease));
        tokio::time::timeout(TIMEOUT, self.leases.patch(&self.name, &manager, &lease)).await??;
        let is_dead = |name: &String, (_, renewed): &mut (_, Timestamp)| {
            *name != self.name && now.duration_since(*renewed) > LASTS
        };
        let dead: Vec<_> = self.others.lock().extract_if(is_dead).collect();
        for (name, _) in dead {
            self.delete(&name).await;
        }
        Ok(())
    }

    pub async fn leave(&self) {
        self.delete(&self.name).await;
    }

    /// What is left behind is deleted by the next replica that starts.
    async fn delete(&self, name: &str) {
        let _ = tokio::time::timeout(Duration::from_secs(2), self.leases.delete(name, &DeleteParams::default())).await;
    }
}
