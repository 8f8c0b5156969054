//! Fences as the cluster has them: Leases in the hub's namespace, which are the parameters of the chart's policy
//! `holdfast-fences`. This is a stored format.

use anyhow::ensure;
use holdfast_proto::sync::digest::sha256_hex;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::kinds::Fence;
use crate::apiserver::TIMEOUT;

/// Each has this label, with the namespace of its workload as the value.
pub const LABEL: &str = "holdfast.io/fence";
/// As `KIND/NAMESPACE/NAME`.
pub const WORKLOAD: &str = "holdfast.io/workload";
const POD: &str = "holdfast.io/pod";
const CONNECTED_AT: &str = "holdfast.io/connected-at";

/// It depends on all of the fence, so a Lease is never changed.
fn name(Fence { workload, node, pod, connected_at }: &Fence) -> String {
    let text = format!("{workload} {node} {} {connected_at}", pod.as_deref().unwrap_or_default());
    format!("holdfast-rollout-fence-{:.20}", sha256_hex(text.as_bytes()))
}

/// Gives the fence that a Lease stands for.
pub fn read(lease: &Lease) -> Option<Fence> {
    let annotations = lease.annotations();
    let fence = Fence {
        workload: annotations.get(WORKLOAD)?.parse().ok()?,
        node: lease.spec.as_ref()?.holder_identity.clone()?,
        pod: annotations.get(POD).cloned(),
        connected_at: annotations.get(CONNECTED_AT)?.parse().ok()?,
    };
    (name(&fence) == lease.name_any()).then_some(fence)
}

/// Makes a fence's Lease, unless it exists.
pub async fn create(leases: &Api<Lease>, fence: &Fence) -> anyhow::Result<()> {
    let always = [(WORKLOAD.into(), fence.workload.to_string()), (CONNECTED_AT.into(), fence.connected_at.to_string())];
    let metadata = ObjectMeta {
        name: Some(name(fence)),
        labels: Some([(LABEL.into(), fence.workload.namespace.clone())].into()),
        annotations: Some(always.into_iter().chain(fence.pod.clone().map(|pod| (POD.into(), pod))).collect()),
        ..ObjectMeta::default()
    };
    let spec = LeaseSpec { holder_identity: Some(fence.node.clone()), ..LeaseSpec::default() };
    let lease = Lease { metadata, spec: Some(spec) };
    unless(409, tokio::time::timeout(TIMEOUT, leases.create(&PostParams::default(), &lease)).await?)
}

/// Deletes a fence's Lease, if it exists.
pub async fn delete(leases: &Api<Lease>, fence: &Fence) -> anyhow::Result<()> {
    unless(404, tokio::time::timeout(TIMEOUT, leases.delete(&name(fence), &DeleteParams::default())).await?)
}

fn unless<T>(harmless: u16, result: kube::Result<T>) -> anyhow::Result<()> {
    match result {
        Err(kube::Error::Api(status)) => ensure!(status.code == harmless, "cannot write a fence: {}", status.message),
        other => _ = other?,
    }
    Ok(())
}
