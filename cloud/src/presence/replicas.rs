//! Which replicas are alive, and where their tunnels listen. Each keeps a Lease, and a second one while it has a
//! connection list.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::connection_list::ConnectionList;
use super::switch::SwitchCheck;
use crate::apiserver::{ApiServer, TIMEOUT};
use crate::transport::{self, Purpose};

const LABEL: &str = "holdfast.io/replica";
/// Has the name that statuses show.
const ANNOTATION: &str = LABEL;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);
/// One that has not renewed its Lease for this long is taken for dead.
const LASTS: SignedDuration = SignedDuration::from_secs(60);
const RELIST_PAUSE: Duration = Duration::from_secs(1);
const MAX_DEPARTED: usize = 1024;
const MAX_DEPARTED_CONNECTION_LISTS: usize = 8;
/// Follows the name of its replica's Lease.
const CONNECTION_LIST_SUFFIX: &str = "-roster";
const CONNECTION_LIST_ANNOTATION: &str = "holdfast.io/roster";

struct Replica {
    name: String,
    address: Option<SocketAddr>,
    renewed: Timestamp,
}

/// Whether a replica is alive.
#[derive(Clone, Copy)]
pub enum Whereabouts {
    /// Or not known to be dead.
    Alive,
    /// With the time of its last sign of life, if that is known.
    Gone(Option<Timestamp>),
}

#[derive(Default)]
struct Known {
    /// By the name of their Lease. `None` until they have been listed.
    alive: Option<HashMap<String, Replica>>,
    /// The last renewals of those whose Lease is gone, by their own name.
    departed: HashMap<String, Timestamp>,
    /// By the name of their replica's Lease.
    connection_lists: HashMap<String, ConnectionList>,
    /// Each with the last renewal of its replica, the latest first.
    departed_connection_lists: VecDeque<(ConnectionList, Timestamp)>,
}

/// A connection on another replica's connection list.
pub struct Listed {
    pub connected_at: Timestamp,
    pub replica: Whereabouts,
}

/// This replica's Lease, and what it knows of the others from theirs.
pub struct Replicas {
    leases: Api<Lease>,
    /// For this replica's own, on the connection that [`SwitchCheck`] needs.
    own_lease: Api<Lease>,
    switch: SwitchCheck,
    lease_name: String,
    pub name: String,
    /// Of its tunnel's listener, if it has one.
    address: Option<SocketAddr>,
    known: Mutex<Known>,
}

fn replica(lease: &Lease) -> Option<(String, Replica)> {
    let (spec, name) = (lease.spec.as_ref()?, lease.annotations().get(ANNOTATION).cloned().unwrap_or_default());
    let address = spec.holder_identity.as_ref().and_then(|it| it.parse().ok());
    Some((lease.name_any(), Replica { name, address, renewed: spec.renew_time.as_ref()?.0 }))
}

fn connection_list(lease: &Lease) -> Option<(String, ConnectionList)> {
    let owner = lease.metadata.name.as_ref()?.strip_suffix(CONNECTION_LIST_SUFFIX)?;
    Some((owner.into(), ConnectionList::parse(lease.annotations().get(CONNECTION_LIST_ANNOTATION)?)?))
}

async fn apply(leases: &Api<Lease>, name: &str, annotations: Value, spec: Value) -> anyhow::Result<Lease> {
    let metadata = json!({ "name": name, "labels": { LABEL: "true" }, "annotations": annotations });
    let lease = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec });
    let manager = PatchParams::apply("holdfast-cloud").force();
    Ok(tokio::time::timeout(TIMEOUT, leases.patch(name, &manager, &Patch::Apply(lease))).await??)
}

impl Known {
    fn add(&mut self, lease: &Lease) {
        self.alive.get_or_insert_default().extend(replica(lease));
        self.connection_lists.extend(connection_list(lease));
    }

    fn remove(&mut self, lease_name: &str) {
        if let Some(owner) = lease_name.strip_suffix(CONNECTION_LIST_SUFFIX) {
            self.connection_lists.remove(owner);
        }
        if let Some(gone) = self.alive.as_mut().and_then(|alive| alive.remove(lease_name)) {
            if self.departed.len() >= MAX_DEPARTED {
                self.departed.clear();
            }
            self.departed.insert(gone.name, gone.renewed);
            if let Some(connection_list) = self.connection_lists.remove(lease_name) {
                self.departed_connection_lists.push_front((connection_list, gone.renewed));
                self.departed_connection_lists.truncate(MAX_DEPARTED_CONNECTION_LISTS);
            }
        }
    }
}

impl Replicas {
    /// Picks the names of this replica and its Lease. Nothing is written yet.
    pub fn new(api: &ApiServer, namespace: &str, address: Option<SocketAddr>) -> anyhow::Result<Self> {
        let name = std::env::var("HOSTNAME").unwrap_or_else(|_| format!("process-{}", std::process::id()));
        let lease_name = format!("holdfast-replica-{:016x}", fastrand::u64(..));
        Ok(Self {
            leases: Api::namespaced(api.client(), namespace),
            own_lease: Api::namespaced(api.new_client(Purpose::Lasting)?, namespace),
            switch: SwitchCheck::new(api, namespace)?,
            lease_name,
            name,
            address,
            known: Mutex::default(),
        })
    }

    /// Gives the addresses of the other replicas' tunnels.
    pub fn others(&self) -> Vec<SocketAddr> {
        let mut addresses: Vec<_> = self.known.lock().alive.iter().flatten().filter_map(|(_, it)| it.address).collect();
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| Some(*address) != self.address);
        addresses
    }

    /// Tells whether another replica of that name is alive. This replica knows its own connections, so any other with
    /// its name is from before its restart.
    pub fn whereabouts(&self, name: &str) -> Whereabouts {
        let known = self.known.lock();
        let is_it = |(lease_name, replica): (&String, &Replica)| replica.name == name && *lease_name != self.lease_name;
        match &known.alive {
            Some(alive) if !alive.iter().any(is_it) => Whereabouts::Gone(known.departed.get(name).copied()),
            _ => Whereabouts::Alive,
        }
    }

    /// Whether any other replica has published a connection list.
    pub fn has_other_connection_lists(&self) -> bool {
        self.known.lock().connection_lists.keys().any(|owner| *owner != self.lease_name)
    }

    /// Gives the edge's latest connection that the others' connection lists have.
    pub fn listed(&self, edge: &str) -> Option<Listed> {
        let known = self.known.lock();
        let is_alive = |owner: &String| known.alive.as_ref().is_some_and(|alive| alive.contains_key(owner));
        let others = known.connection_lists.iter().filter(|(owner, _)| **owner != self.lease_name && is_alive(owner));
        let departed = known
            .departed_connection_lists
            .iter()
            .map(|(connection_list, last)| (connection_list, Whereabouts::Gone(Some(*last))));
        let all = departed.chain(others.map(|(_, connection_list)| (connection_list, Whereabouts::Alive)));
        let listed = all.filter_map(|(connection_list, replica)| {
            Some(Listed { connected_at: connection_list.connected_at(edge)?, replica })
        });
        listed.max_by_key(|it| it.connected_at)
    }

    /// Writes this replica's connection list into its second Lease.
    pub async fn publish(&self, connection_list: &ConnectionList) -> anyhow::Result<()> {
        let annotations = json!({ CONNECTION_LIST_ANNOTATION: connection_list.text() });
        apply(&self.leases, &format!("{}{CONNECTION_LIST_SUFFIX}", self.lease_name), annotations, json!({}))
            .await
            .map(drop)
    }

    /// Follows all Leases, renews this replica's, and deletes those of the dead, for ever.
    pub async fn run(&self) {
        tokio::join!(self.follow(), self.keep_up());
    }

    async fn follow(&self) {
        let mut events = transport::follow(self.leases.clone(), Config::default().labels(LABEL), RELIST_PAUSE);
        let mut listed = Known::default();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed = Known::default(),
                Ok(Event::InitApply(lease)) => listed.add(&lease),
                Ok(Event::InitDone) => {
                    let mut known = self.known.lock();
                    known.alive = Some(listed.alive.take().unwrap_or_default());
                    known.connection_lists = std::mem::take(&mut listed.connection_lists);
                }
                Ok(Event::Apply(lease)) => self.known.lock().add(&lease),
                Ok(Event::Delete(lease)) => {
                    if lease.name_any() == self.lease_name {
                        self.switch.note_deletion();
                    }
                    self.known.lock().remove(&lease.name_any());
                }
                Err(error) => tracing::debug!(%error, "cannot watch the replicas' Leases"),
            }
        }
    }

    async fn keep_up(&self) {
        let mut has_renewed = true;
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            self.switch.check(&self.lease_name).await;
            let renewed = self.renew().await;
            match &renewed {
                // After an outage of the apiserver the others have not had their turn yet.
                Ok(()) if has_renewed => self.delete_dead().await,
                Err(error) if has_renewed => tracing::debug!(%error, "cannot renew this replica's Lease"),
                _ => {}
            }
            has_renewed = renewed.is_ok();
        }
    }

    /// Creates or renews this replica's Lease.
    pub async fn renew(&self) -> anyhow::Result<()> {
        let now = format!("{:.6}", Timestamp::now());
        let spec = json!({ "holderIdentity": self.address, "renewTime": now, "leaseDurationSeconds": LASTS.as_secs() });
        let lease = apply(&self.own_lease, &self.lease_name, json!({ ANNOTATION: self.name }), spec).await?;
        self.switch.note_renewal(&lease);
        Ok(())
    }

    async fn delete_dead(&self) {
        let now = Timestamp::now();
        let is_dead =
            |(name, it): &(&String, &Replica)| **name != self.lease_name && now.duration_since(it.renewed) > LASTS;
        let dead: Vec<_> =
            self.known.lock().alive.iter().flatten().filter(is_dead).map(|(name, _)| name.clone()).collect();
        let is_ownerless = |known: &Known, owner| known.alive.as_ref().is_some_and(|alive| !alive.contains_key(owner));
        let ownerless: Vec<_> = {
            let known = self.known.lock();
            known.connection_lists.keys().filter(|owner| is_ownerless(&known, *owner)).cloned().collect()
        };
        for name in dead.iter().chain(&ownerless) {
            self.delete(name).await;
        }
    }

    /// Deletes this replica's Lease and its connection list.
    pub async fn leave(&self) {
        self.delete(&self.lease_name).await;
    }

    /// Its connection list goes second, so that the others keep it as that of one who has departed. What is left behind
    /// is deleted by another replica.
    async fn delete(&self, name: &str) {
        for name in [name, &format!("{name}{CONNECTION_LIST_SUFFIX}")] {
            let _ =
                tokio::time::timeout(Duration::from_secs(1), self.leases.delete(name, &DeleteParams::default())).await;
        }
    }
}
