//! kube-proxy and CoreDNS as DaemonSets, and a resolver for the names outside the cluster.

use std::fs;

use serde_json::json;

use super::device::kube_proxy_config;
use super::{GATEWAY, Site, image, values};
use crate::process::Process;
use crate::tools::tool;
use crate::until;

/// The chart's own default, whichever release the program is.
const COREDNS: &str = "docker.io/coredns/coredns:1.12.1";
pub const OUTSIDE_NAME: &str = "bank.example.com";
pub const OUTSIDE_ADDRESS: &str = "192.0.2.7";

impl Site {
    /// Devices that are made afterwards have their images.
    pub async fn install_addons(&mut self) {
        self.install_kube_proxy().await;
        let mut values = values();
        values["dns"] = json!({ "enabled": true });
        self.cluster.install(&values).await;
    }

    /// Devices that are made afterwards have its image.
    pub async fn install_dns(&mut self) {
        self.cluster.install(&json!({ "kubelet": { "enabled": true }, "replicas": 0 })).await;
        self.images = vec![image::of(COREDNS, &[("/coredns", &tool("coredns").await)])];
    }

    /// With its defaults, which set sysctls, so only for a virtual machine.
    pub async fn install_kube_proxy_of_chart(&self) {
        let kube_proxy = json!({ "enabled": true, "image": image::KUBE_PROXY });
        self.cluster.install(&json!({ "kubelet": { "enabled": true }, "kubeProxy": kube_proxy, "replicas": 0 })).await;
    }

    /// Devices that are made afterwards have its image, and that of CoreDNS.
    pub async fn install_kube_proxy(&mut self) {
        let version = self.admin.get("/version").await.ok()["gitVersion"].as_str().unwrap().to_owned();
        let kubeadm = |kind: &str| json!({ "apiVersion": "kubeadm.k8s.io/v1beta3", "kind": kind });
        let (mut init, mut cluster) = (kubeadm("InitConfiguration"), kubeadm("ClusterConfiguration"));
        init["localAPIEndpoint"] = json!({ "advertiseAddress": GATEWAY, "bindPort": self.cluster.address.port() });
        init["nodeRegistration"] = json!({ "name": "control-plane", "criSocket": "unix:///unused.sock" });
        (cluster["kubernetesVersion"], cluster["imageRepository"]) = (version.clone().into(), "example.com".into());
        fs::write(self.cluster.path("kubeadm.yaml"), format!("{init}\n---\n{cluster}\n---\n{}\n", kube_proxy_config()))
            .unwrap();
        // This phase writes to the cluster, and to nothing else.
        let kubeconfig = format!("--kubeconfig={}", self.cluster.kubeconfig.display());
        let phase = ["init", "phase", "addon", "kube-proxy", "--config=kubeadm.yaml", &kubeconfig];
        self.cluster.run("kubeadm", &phase).await.success();

        let (kube_proxy, nft) = (tool("kube-proxy").await, which::which("nft").unwrap());
        // Without these names a kube-proxy that finds the rules of an earlier one takes them for stale, and removes its own.
        let protocols = self.cluster.path("protocols");
        fs::write(&protocols, "tcp 6 TCP\nudp 17 UDP\n").unwrap();
        self.images = vec![
            image::of(
                &format!("example.com/kube-proxy:{version}"),
                &[("/usr/local/bin/kube-proxy", &kube_proxy), ("/bin/nft", &nft), ("/etc/protocols", &protocols)],
            ),
            image::of(COREDNS, &[("/coredns", &tool("coredns").await)]),
        ];
    }

    /// For a device without an edge, whose `KUBERNETES_SERVICE_HOST` is no address of its own.
    pub async fn bind_dns_without_edge(&self) {
        let path = "/api/v1/namespaces/kube-system/configmaps/holdfast-dns";
        let corefile = self.admin.get(path).await.ok()["data"]["Corefile"].as_str().unwrap().to_owned();
        let corefile = corefile.replace("{$KUBERNETES_SERVICE_HOST}", "169.254.20.1");
        let daemon_set = "/apis/apps/v1/namespaces/kube-system/daemonsets/holdfast-dns";
        until("the hub has made the DaemonSet", async || self.admin.get(daemon_set).await.code == 200).await;
        // Without the manifest, the hub leaves the DaemonSet alone.
        self.admin.patch(path, &json!({ "data": { "Corefile": corefile, "daemonset.json": null } })).await.ok();
        let on_any_node = json!({ "spec": { "template": { "spec": { "nodeSelector": null } } } });
        self.admin.patch(daemon_set, &on_any_node).await.ok();
    }

    /// The one that devices have in their `resolv.conf`. It knows [`OUTSIDE_NAME`].
    pub async fn start_resolver(&self) -> Process {
        let corefile = format!(". {{\nbind {GATEWAY}\nhosts /dev/null {{\n{OUTSIDE_ADDRESS} {OUTSIDE_NAME}\n}}\n}}\n");
        fs::write(self.cluster.path("Corefile"), corefile).unwrap();
        Process::spawn(&mut self.cluster.command(tool("coredns").await), self.cluster.path("resolver.log"))
    }
}
