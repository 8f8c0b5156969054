//! The objects that the kubelet and kube-proxy are shown changed, so that pods reach this edge and trust it.

use std::net::{IpAddr, SocketAddr};

use holdfast_proto::api::json::{find, replace, scalar};
use holdfast_proto::api::labels::LabelSelector;
use holdfast_proto::api::scope::Scope;
use serde_json::{Value, json};

use crate::serve::extension::Rewriter;

const ROOT_CA: &str = "kube-root-ca.crt";
const KUBE_PROXY: &str = "kube-proxy";
/// Every implementation of Services leaves out those with this label, and nothing else has a reason to.
const OF_PROXIES: &str = "!service.kubernetes.io/service-proxy-name";

/// Where pods find the API on this device.
pub struct LocalApi {
    pub address: SocketAddr,
    pub ca_pem: String,
    /// Whether the Service's own port leads to the edge, which takes the local view.
    pub has_service_port: bool,
}

/// Whether it is what kube-proxy watches.
pub fn is_of_service_proxy(scope: &Scope) -> bool {
    scope.resource.is_core("services") && OF_PROXIES.parse::<LabelSelector>().is_ok_and(|it| it.covers(&scope.labels))
}

/// The object's namespace and name.
fn identity(json: &[u8]) -> Option<(String, String)> {
    let metadata = find(json, "metadata")?;
    scalar(metadata, "namespace").zip(scalar(metadata, "name"))
}

/// The object with one member changed.
fn edit(json: &[u8], member: &str, change: impl FnOnce(&mut Value) -> Option<()>) -> Option<Vec<u8>> {
    let mut value: Value = serde_json::from_slice(find(json, member)?).ok().filter(Value::is_object)?;
    change(&mut value)?;
    replace(json, member, value.to_string().as_bytes())
}

impl LocalApi {
    /// Whether a read of the scope may hold one that the kubelet is shown changed.
    pub fn concerns(scope: &Scope) -> bool {
        let is_kube_proxys = scope.name() == Some(KUBE_PROXY) && scope.namespace.as_deref() == Some("kube-system");
        scope.resource.is_core("services")
            || (scope.resource.is_core("configmaps") && (scope.name() == Some(ROOT_CA) || is_kube_proxys))
    }

    /// The kubelet makes `KUBERNETES_SERVICE_HOST` and `_PORT` of the first port, and `KUBERNETES_PORT_443_TCP` and the
    /// like of each.
    fn point_service_here(&self, spec: &mut Value) -> Option<()> {
        let (ip, ports) = (self.address.ip(), spec.get_mut("ports")?.as_array_mut()?);
        let own = std::mem::replace(ports.first_mut()?.get_mut("port")?, self.address.port().into());
        if self.has_service_port && own != self.address.port() {
            ports.push(json!({ "protocol": "TCP", "port": own }));
        }
        (spec["clusterIP"], spec["clusterIPs"]) = (json!(ip), json!([ip]));
        Some(())
    }

    /// The edge's CA goes first, since some clients read no further. The cluster's stays, for pods that reach the
    /// apiserver at another address.
    fn add_ca(&self, data: &mut Value) -> Option<()> {
        let bundle = data.get_mut("ca.crt")?;
        *bundle = format!("{}\n{}", self.ca_pem.trim_end(), bundle.as_str()?).into();
        Some(())
    }

    fn point_kubeconfig_here(&self, data: &mut Value) -> Option<()> {
        // The first is kubeadm's key, and the second that of EKS.
        let key = ["kubeconfig.conf", "kubeconfig"].into_iter().find(|key| data.get(key).is_some())?;
        let kubeconfig = data.get_mut(key)?;
        *kubeconfig = with_server(kubeconfig.as_str()?, self.address)?.into();
        Some(())
    }
}

/// Gives the kubeconfig with `address` as the server of each cluster. `None` if it is no kubeconfig.
fn with_server(kubeconfig: &str, address: SocketAddr) -> Option<String> {
    let mut parsed: Value = serde_saphyr::from_str(kubeconfig).ok()?;
    for entry in parsed.get_mut("clusters")?.as_array_mut()? {
        *entry.pointer_mut("/cluster/server")? = format!("https://{address}").into();
    }
    serde_saphyr::to_string(&parsed).ok()
}

impl Rewriter for LocalApi {
    /// The apiserver's answer would send pods past the edge.
    fn why_not_forwarded(&self) -> Option<&'static str> {
        Some("the kubelet gets this from the replica alone")
    }

    fn rewrite(&self, kind: &str, json: &[u8]) -> Option<Vec<u8>> {
        let (namespace, name) = identity(json)?;
        match (kind, &*namespace, &*name) {
            ("Service", "default", "kubernetes") => edit(json, "spec", |spec| self.point_service_here(spec)),
            ("ConfigMap", _, ROOT_CA) => edit(json, "data", |data| self.add_ca(data)),
            ("ConfigMap", "kube-system", KUBE_PROXY) => edit(json, "data", |data| self.point_kubeconfig_here(data)),
            _ => None,
        }
    }
}

/// Has kube-proxy send the Service's port at the edge's address to the edge. `KUBERNETES_PORT_443_TCP` names that, and
/// the edge does not listen there, since an ingress on this device may.
pub struct ServicePort(pub SocketAddr);

impl ServicePort {
    /// Whether the edge's address is IPv4, and link-local or loopback. At an address that others reach too, it would
    /// take the port from whatever serves them.
    pub fn is_possible(&self) -> bool {
        matches!(self.0.ip(), IpAddr::V4(ip) if ip.is_link_local() || ip.is_loopback())
    }

    /// Whether a read of the scope is to be shown the changed Service.
    pub fn concerns(&self, scope: &Scope) -> bool {
        self.is_possible() && self.0.port() != 443 && is_of_service_proxy(scope)
    }
}

impl Rewriter for ServicePort {
    fn rewrite(&self, _: &str, json: &[u8]) -> Option<Vec<u8>> {
        identity(json).filter(|(namespace, name)| namespace == "default" && name == "kubernetes")?;
        edit(json, "spec", |spec| {
            let others = spec["externalIPs"].as_array().into_iter().flatten().cloned();
            spec["externalIPs"] = others.chain([json!(self.0.ip())]).collect();
            Some(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_ca_is_the_first_that_a_pod_finds() {
        let address = "169.254.20.1:10443".parse().unwrap();
        let api = LocalApi { address, ca_pem: "the edge's\n".into(), has_service_port: false };
        let map = json!({ "metadata": { "namespace": "a", "name": ROOT_CA }, "data": { "ca.crt": "the cluster's\n" } });
        let shown: Value =
            serde_json::from_slice(&api.rewrite("ConfigMap", map.to_string().as_bytes()).unwrap()).unwrap();
        assert_eq!(shown["data"]["ca.crt"], "the edge's\nthe cluster's\n");
    }

    #[test]
    fn kube_proxy_is_sent_to_the_edge_under_either_key() {
        let api =
            LocalApi { address: "169.254.20.1:10443".parse().unwrap(), ca_pem: String::new(), has_service_port: false };
        let in_yaml = "clusters:\r\n- cluster:\r\n    server: https://cluster # the apiserver\r\n";
        let in_json = r#"{"clusters": [{"cluster": {"server": "https://cluster"}}]}"#;
        for (key, kubeconfig) in [("kubeconfig.conf", in_yaml), ("kubeconfig", in_json)] {
            let metadata = json!({ "namespace": "kube-system", "name": KUBE_PROXY });
            let map = json!({ "metadata": metadata, "data": { key: kubeconfig } });
            let shown: Value =
                serde_json::from_slice(&api.rewrite("ConfigMap", map.to_string().as_bytes()).unwrap()).unwrap();
            assert_eq!(shown["data"][key], "clusters:\n- cluster:\n    server: https://169.254.20.1:10443\n");
        }
    }

    #[test]
    fn port_443_is_taken_only_at_an_address_that_no_other_host_reaches() {
        let services = Scope { labels: OF_PROXIES.parse().unwrap(), ..crate::node::stored::core("services") };
        let is_taken = |address: &str| ServicePort(address.parse().unwrap()).concerns(&services);
        assert_eq!(["169.254.20.1:10443", "192.168.1.10:10443", "[fd00::1]:10443"].map(is_taken), [true, false, false]);
    }
}
