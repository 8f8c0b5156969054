//! The two objects that the kubelet is shown changed, so that its pods reach this edge and trust it.

use std::net::SocketAddr;

use holdfast_proto::api::json::{find, scalar};
use holdfast_proto::api::scope::Scope;
use serde_json::Value;

use crate::serve::extension::View;

const ROOT_CA: &str = "kube-root-ca.crt";

/// Where pods find the API on this device.
pub struct LocalApi {
    pub address: SocketAddr,
    pub ca_pem: String,
}

impl LocalApi {
    /// Whether a read of the scope may hold one of the two.
    pub fn concerns(scope: &Scope) -> bool {
        scope.resource.is_core("services") || (scope.resource.is_core("configmaps") && scope.name() == Some(ROOT_CA))
    }
}

impl View for LocalApi {
    /// The apiserver's answer would send pods past the edge.
    fn why_not_forwarded(&self) -> &'static str {
        "the kubelet gets this from the replica alone"
    }
    fn rewrite(&self, kind: &str, json: &[u8]) -> Option<Vec<u8>> {
        let metadata = find(json, "metadata")?;
        let replace = |json: &[u8], path, value: Value| {
            holdfast_proto::api::json::replace(json, path, value.to_string().as_bytes())
        };
        let read = |path| serde_json::from_slice::<Value>(find(json, path)?).ok();
        match (kind, scalar(metadata, "namespace")?.as_str(), scalar(metadata, "name")?.as_str()) {
            // The kubelet makes KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT of these.
            ("Service", "default", "kubernetes") => {
                let (mut spec, ip) = (read("spec")?, self.address.ip().to_string());
                *spec.pointer_mut("/ports/0/port")? = self.address.port().into();
                (spec["clusterIP"], spec["clusterIPs"]) = (ip.clone().into(), vec![ip].into());
                replace(json, "spec", spec)
            }
            // The cluster's CA stays, for pods that reach the apiserver by its name.
            ("ConfigMap", _, ROOT_CA) => {
                let mut data = read("data")?;
                let bundle = data.get_mut("ca.crt")?;
                *bundle = format!("{}\n{}", bundle.as_str()?.trim_end(), self.ca_pem).into();
                replace(json, "data", data)
            }
            _ => None,
        }
    }
}
