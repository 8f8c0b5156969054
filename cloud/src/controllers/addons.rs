//! Makes the DaemonSet of CoreDNS or of kube-proxy from the manifest in the chart's ConfigMap.
//!
//! If Helm made it, `helm upgrade --wait` would fail while any shop is offline. An admission policy holds the hub to
//! the chart's manifest, and the ConfigMap owns the DaemonSet, so that both go together.

use std::sync::Arc;

use anyhow::Context;
use futures::stream::BoxStream;
use futures::{StreamExt, future, stream};
use holdfast_proto::api::node::DNS_DAEMON_SET;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, Resource};

use super::runner::Reconciler;
use crate::transport::follow_object;

const NAMESPACE: &str = "kube-system";
/// The names of the DaemonSets that the hub makes.
pub const ADDONS: [&str; 2] = [DNS_DAEMON_SET, "holdfast-kube-proxy"];
const MANIFEST_KEY: &str = "daemonset.json";

/// The controller of one DaemonSet.
pub struct Addon {
    /// Of both the ConfigMap and the DaemonSet.
    pub name: &'static str,
    pub client: Client,
}

impl Addon {
    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}

impl Reconciler for Addon {
    const TASK: &str = "write a DaemonSet for edges";

    async fn triggers(self: Arc<Self>) -> BoxStream<'static, String> {
        let manifests = follow_object(self.config_maps(), self.name).map(drop);
        let daemon_sets = Api::<PartialObjectMeta<DaemonSet>>::namespaced(self.client.clone(), NAMESPACE);
        let deletions = follow_object(daemon_sets, self.name).filter(|found| future::ready(found.is_none())).map(drop);
        stream::select(manifests, deletions).map(move |()| self.name.into()).boxed()
    }

    async fn reconcile(&self, _: &str) -> anyhow::Result<()> {
        let Some(config_map) = self.config_maps().get_opt(self.name).await? else { return Ok(()) };
        let Some(manifest) = config_map.data.as_ref().and_then(|data| data.get(MANIFEST_KEY)) else { return Ok(()) };
        let mut wanted: DaemonSet = serde_json::from_str(manifest).context("the chart's manifest is not valid")?;
        wanted.metadata.owner_references = Some(config_map.owner_ref(&()).into_iter().collect());
        // A merge patch leaves alone what it does not name, and the manifest has no empty list.
        let pod = wanted.spec.get_or_insert_default().template.spec.get_or_insert_default();
        pod.image_pull_secrets.get_or_insert_default();

        let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), NAMESPACE);
        match daemon_sets.patch(self.name, &PatchParams::default(), &Patch::Merge(&wanted)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                daemon_sets.patch(self.name, &PatchParams::apply("holdfast-cloud"), &Patch::Apply(&wanted)).await?
            }
            patched => patched?,
        };
        Ok(())
    }
}
