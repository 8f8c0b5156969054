//! The reads and writes of rollouts: a workload with its revisions and volumes, the Leases of its turns and
//! fences, and nominations.

use anyhow::{Context, ensure};
use holdfast_proto::api::affinity::NodeAffinity;
use holdfast_proto::api::json;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_proto::sync::digest::sha256_hex;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::fence_leases::WORKLOAD;
use super::kinds::{NOMINATED_AT, Pod, PodObject};
use super::pacing::Turns;
use super::workload::{Object, Workload};
use crate::apiserver::{Actor, ApiServer, TIMEOUT};

const TURNS: &str = "holdfast.io/turns";

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

/// The hub's client for rollouts.
pub struct Cluster {
    pub api: ApiServer,
    /// In the hub's namespace.
    pub leases: Api<Lease>,
}

/// A workload's turns, as they were read.
pub struct StoredTurns {
    pub turns: Turns,
    /// `None` while there is no Lease.
    version: Option<String>,
}

fn lease_name(workload: &WorkloadRef) -> String {
    format!("holdfast-rollout-{:.20}", sha256_hex(workload.to_string().as_bytes()))
}

impl Cluster {
    /// Makes a consistent list. The hub may list all of these, and so needs no right to get them.
    async fn list<T: DeserializeOwned>(&self, scope: &Scope) -> anyhow::Result<Vec<T>> {
        let listed = self.api.get(&Actor::Cloud, &scope.list_target(&[]), "application/json").await;
        let body = listed.map_err(|why| anyhow::anyhow!(why.message()))?;
        Ok(serde_json::from_slice::<List<T>>(&body).with_context(|| format!("cannot read {scope}"))?.items)
    }

    /// Reads a workload as it is now. `None` if it is gone, or asks to be left alone.
    pub async fn workload(&self, name: &WorkloadRef) -> anyhow::Result<Option<Workload>> {
        let all = |plural| Scope::all(Resource::new("apps", "v1", plural), Some(&name.namespace));
        let Some(object) = self.list::<Object>(&all(name.kind.plural()).named(&name.name)).await?.pop() else {
            return Ok(None);
        };
        let revisions = all(if name.kind == Kind::Deployment { "replicasets" } else { "controllerrevisions" });
        let labels = object.selector().parse().map_err(|why| anyhow::anyhow!("its selector is not valid: {why}"))?;
        let revisions = self.list(&Scope { labels, ..revisions }).await?;
        Ok(Workload::new(name.kind, object, revisions))
    }

    /// Reads which Nodes can mount a claim's volume. Any can if it has none yet.
    pub async fn volume_affinity(&self, namespace: &str, claim: &str) -> anyhow::Result<NodeAffinity> {
        let find = async |plural, namespace, name: &str| {
            let scope = Scope::all(Resource::new("", "v1", plural), namespace).named(name);
            anyhow::Ok(self.list::<Box<serde_json::value::RawValue>>(&scope).await?.pop())
        };
        let claim = find("persistentvolumeclaims", Some(namespace), claim).await?;
        let Some(volume) = claim.and_then(|it| json::scalar(it.get().as_bytes(), "spec.volumeName")) else {
            return Ok(NodeAffinity::default());
        };
        let volume = find("persistentvolumes", None, &volume).await?;
        let affinity = volume.as_ref().and_then(|it| json::find(it.get().as_bytes(), "spec.nodeAffinity"));
        Ok(affinity.map(serde_json::from_slice).transpose()?.unwrap_or_default())
    }

    /// Has the scheduler try a node first for a pod, unless the pod has changed. `now` is the Unix time.
    pub async fn nominate(&self, namespace: &str, pod: &Pod, node: &str, now: i64) -> anyhow::Result<()> {
        let version = pod.refusal.as_ref().map(|it| &it.resource_version);
        let metadata = json!({ "resourceVersion": version, "annotations": { NOMINATED_AT: now.to_string() } });
        let patch = Patch::Merge(json!({ "metadata": metadata, "status": { "nominatedNodeName": node } }));
        let pods = Api::<PodObject>::namespaced(self.api.client(), namespace);
        let patched =
            tokio::time::timeout(TIMEOUT, pods.patch_status(&pod.name, &PatchParams::default(), &patch)).await?;
        is_written(patched).map(drop).context("cannot nominate a node for its pod")
    }

    /// Reads a workload's turns.
    pub async fn turns(&self, workload: &WorkloadRef) -> anyhow::Result<StoredTurns> {
        let lease = tokio::time::timeout(TIMEOUT, self.leases.get_opt(&lease_name(workload))).await??;
        let metadata = lease.unwrap_or_default().metadata;
        let turns = metadata.annotations.and_then(|all| serde_json::from_str(all.get(TURNS)?).ok());
        Ok(StoredTurns { turns: turns.unwrap_or_default(), version: metadata.resource_version })
    }

    /// Stores a workload's turns. False if another replica has changed them since they were read. Without a turn there
    /// is no Lease.
    pub async fn store(&self, workload: &WorkloadRef, before: &StoredTurns, turns: &Turns) -> anyhow::Result<bool> {
        if before.turns == *turns && !turns.holders.is_empty() {
            return Ok(true);
        }
        let annotations = [(TURNS.into(), serde_json::to_string(turns)?), (WORKLOAD.into(), workload.to_string())];
        let metadata = ObjectMeta {
            name: Some(lease_name(workload)),
            annotations: Some(annotations.into()),
            resource_version: before.version.clone(),
            ..ObjectMeta::default()
        };
        let lease = Lease { metadata, spec: None };
        self.write_lease(&lease, !turns.holders.is_empty()).await.context("cannot store its turns")
    }

    /// Writes a Lease, or deletes one that is not to exist. False if the cluster has another version than it names.
    pub async fn write_lease(&self, lease: &Lease, is_to_exist: bool) -> anyhow::Result<bool> {
        let name = lease.name_any();
        let write = async {
            match (lease.resource_version(), is_to_exist) {
                (None, false) => Ok(()),
                (None, true) => self.leases.create(&PostParams::default(), lease).await.map(drop),
                // An update would make a Lease again that has been deleted.
                (Some(_), true) => {
                    self.leases.patch(&name, &PatchParams::default(), &Patch::Merge(lease)).await.map(drop)
                }
                (resource_version, false) => {
                    let params = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
                    self.leases.delete(&name, &params).await.map(drop)
                }
            }
        };
        is_written(tokio::time::timeout(TIMEOUT, write).await?)
    }
}

/// False if the object has changed or gone since it was read.
fn is_written<T>(result: kube::Result<T>) -> anyhow::Result<bool> {
    match result {
        Err(kube::Error::Api(status)) => {
            ensure!(matches!(status.code, 404 | 409), "{}", status.message);
            Ok(false)
        }
        written => Ok(written.map(|_| true)?),
    }
}
