//! Ships versions to a shop that has a workload of each shape, and measures for how long each is closed. The times that
//! pass here are those of outages, and no waits for a condition.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::image;
use super::registry::{PULL_SECRET, Registry};
use super::shop::{Kind, Moment, Shop, now};
use crate::workloads::Shape;
use crate::{until, within};

const PATIENCE: Duration = Duration::from_secs(420);
const DEFAULT: &str = "/api/v1/namespaces/default";
/// A version whose name has this serves nothing. Each needs the Secret of its version.
const SELL: &str = r#"trap exit TERM
case $(cat /www/version) in *broken*) sleep 100000 & wait;; esac
test -s /password/word && httpd -f -p 8080 -h /www & wait"#;
const BUY: &str = r#"trap exit TERM
for name in $NAMES; do
    while :; do
        read now _ </proc/uptime
        version=$(busybox timeout 1 wget -q -O- http://$name.default.svc.cluster.local./version 2>/dev/null)
        echo "$now ${version:-lost}" >>/out/$name
        sleep 0.2
    done &
done
wait"#;

/// For each [`Shape`], in the order of [`Shape::ALL`].
#[derive(Debug)]
pub struct Outcome {
    /// All gaps between two sales in which one was lost, added up.
    pub closed: [Duration; 5],
    /// The versions that have sold, each once.
    pub versions: [Vec<String>; 5],
}

pub struct Releases {
    kind: Kind,
    /// The number of the last version.
    shipped: u32,
    /// What is to sell once all has settled.
    pub version: String,
    pub shop: Shop,
}

impl Releases {
    /// Puts the five workloads in the place of the shop's own.
    pub async fn in_shop(shop: Shop, kind: Kind) -> Self {
        let mut releases = Self { kind, shipped: 0, version: String::new(), shop };
        let admin = releases.shop.site.admin.clone();
        for path in ["deployments/till", "statefulsets/db"] {
            admin.delete(&format!("/apis/apps/v1/namespaces/default/{path}")).await.ok();
        }
        let first = releases.build("").await;
        for shape in Shape::ALL {
            shape.create(&admin, &shape.manifest(first.clone())).await;
            let spec = json!({ "selector": { "app": shape.name() }, "ports": [{ "port": 80, "targetPort": 8080 }] });
            admin
                .post(&format!("{DEFAULT}/services"), &json!({ "metadata": { "name": shape.name() }, "spec": spec }))
                .await
                .ok();
        }
        let mut buyer = releases.placement();
        let names = json!([{ "name": "NAMES", "value": Shape::ALL.map(Shape::name).join(" ") }]);
        let mounts = json!([{ "name": "out", "mountPath": "/out" }]);
        buyer["containers"] = json!([{ "name": "main", "image": image::NAME, "command": ["sh", "-c", BUY], "env": names, "volumeMounts": mounts }]);
        buyer["volumes"] = json!([{ "name": "out", "hostPath": { "path": releases.shop.site.cluster.path("pods") } }]);
        admin.post(&format!("{DEFAULT}/pods"), &json!({ "metadata": { "name": "buyer" }, "spec": buyer })).await.ok();
        releases.settle(now()).await;
        releases
    }

    /// Without Holdfast, pods need the tolerations that the hub would give them.
    fn placement(&self) -> Value {
        let node = if self.kind == Kind::Direct { "direct" } else { "shop" };
        let keys = ["holdfast.io/edge", "node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];
        let toleration = |key: &str| {
            let effect = if key.starts_with("holdfast") { "NoSchedule" } else { "NoExecute" };
            json!({ "key": key, "operator": "Exists", "effect": effect })
        };
        json!({ "nodeSelector": { "kubernetes.io/hostname": node }, "tolerations": keys.map(toleration) })
    }

    /// Pushes the next version and makes its Secret, unless its `flaw` is that it lacks one of them. Gives its pod spec.
    async fn build(&mut self, flaw: &str) -> Value {
        self.shipped += 1;
        let version = format!("{}{flaw}", self.shipped);
        if flaw != "-no-image" {
            self.shop.registry().await.push(&image::busybox(), &version).await;
        }
        if flaw != "-no-secret" {
            let secret = json!({ "metadata": { "name": format!("v{version}") }, "stringData": { "word": "sesame" } });
            self.shop.site.admin.post(&format!("{DEFAULT}/secrets"), &secret).await.ok();
        }
        let mut spec = self.placement();
        spec["imagePullSecrets"] = json!([{ "name": PULL_SECRET }]);
        spec["volumes"] = json!([{ "name": "password", "secret": { "secretName": format!("v{version}") } }]);
        spec["containers"] = json!([{
            "name": "main",
            "image": Registry::name(&version),
            "command": ["sh", "-c", SELL],
            "volumeMounts": [{ "name": "password", "mountPath": "/password" }],
            "readinessProbe": { "tcpSocket": { "port": 8080 }, "periodSeconds": 1 },
        }]);
        if flaw.is_empty() {
            self.version = version;
        }
        spec
    }

    async fn ship_spec(&self, spec: &Value) {
        for shape in Shape::ALL {
            shape.ship(&self.shop.site.admin, spec).await;
        }
    }

    async fn ship(&mut self, flaw: &str) {
        let spec = self.build(flaw).await;
        self.ship_spec(&spec).await;
    }

    async fn undo(&self) {
        for shape in Shape::ALL {
            self.shop.site.cluster.run("kubectl", &["rollout", "undo", &shape.reference()]).await.success();
        }
    }

    /// Kubernetes leaves a StatefulSet's pod that has never been ready for a person to delete.
    async fn delete_stuck_pod(&self) {
        let (admin, path) = (&self.shop.site.admin, format!("{DEFAULT}/pods/statefulset-0"));
        let image = admin.get(&path).await.json()["spec"]["containers"][0]["image"].take();
        if self.kind == Kind::Direct && image != Registry::name(&self.version) {
            admin.delete(&path).await;
        }
    }

    /// Waits until a third of the next download has crossed.
    async fn until_downloading(&mut self) {
        let link = self.shop.registry().await.link();
        let before = link.bytes();
        until("the download is under way", async || link.bytes() > before + 30_000).await;
    }

    async fn outage(&mut self, seconds: u64) {
        self.shop.cut_link();
        sleep(Duration::from_secs(seconds)).await;
        self.shop.mend_link();
    }

    async fn go_offline(&mut self) {
        self.shop.cut_link();
        until("the cluster has noticed", async || {
            self.shop.site.readiness(&format!("{DEFAULT}/pods/statefulset-0")).await == "False"
        })
        .await;
    }

    /// Waits until each workload has one pod, which is ready and sells the last good version.
    async fn settle(&self, since: Moment) -> Outcome {
        for shape in Shape::ALL {
            within(PATIENCE, &format!("{} has settled on {}", shape.name(), self.version), async || {
                let [pod] = &shape.pods(&self.shop.site.admin).await[..] else { return false };
                let path = format!("{DEFAULT}/pods/{}", crate::api::name(pod));
                pod["spec"]["containers"][0]["image"] == Registry::name(&self.version)
                    && pod["metadata"]["deletionTimestamp"].is_null()
                    && self.shop.site.readiness(&path).await == "True"
            })
            .await;
        }
        let settled = now();
        let sales = |shape: Shape, since| self.shop.pods.events(&shape.name(), since);
        within(PATIENCE, "all sell the last version", async || {
            let sells =
                |shape| sales(shape, settled).iter().rev().take_while(|(_, it)| *it == self.version).count() >= 10;
            Shape::ALL.into_iter().all(sells)
        })
        .await;
        let versions = |shape| {
            let mut versions: Vec<_> =
                sales(shape, since).into_iter().map(|(_, it)| it).filter(|it| it != "lost").collect();
            versions.sort();
            versions.dedup();
            versions
        };
        Outcome {
            closed: Shape::ALL.map(|shape| closed(&sales(shape, since), since)),
            versions: Shape::ALL.map(versions),
        }
    }

    /// The image is on the device, and the link is good. That is what stopping and starting take.
    pub async fn restart(&mut self) -> Outcome {
        let since = now();
        let mut spec = self.placement();
        spec["terminationGracePeriodSeconds"] = fastrand::u32(20..1000).into();
        let before: Vec<_> =
            futures::future::join_all(Shape::ALL.map(|it| it.pods(&self.shop.site.admin))).await.concat();
        self.ship_spec(&spec).await;
        for pod in before {
            let path = format!("{DEFAULT}/pods/{}", crate::api::name(&pod));
            let is_gone =
                async || self.shop.site.admin.get(&path).await.json()["metadata"]["uid"] != pod["metadata"]["uid"];
            until("the old pod is gone", is_gone).await;
        }
        self.settle(since).await
    }

    /// The link falls during the download, for 30 s.
    pub async fn cut_during_download(&mut self) -> Outcome {
        let since = now();
        self.ship("").await;
        self.until_downloading().await;
        self.outage(30).await;
        self.settle(since).await
    }

    /// The same for 45 s, with a power cut. The cluster has deleted the Secret of the old version by then.
    pub async fn reboot_during_download(&mut self) -> Outcome {
        let (since, old) = (now(), self.version.clone());
        self.ship("").await;
        self.until_downloading().await;
        self.shop.cut_link();
        self.shop.site.admin.delete(&format!("{DEFAULT}/secrets/v{old}")).await.ok();
        self.shop.device.cut_power();
        self.shop.device.power_on();
        self.outage(45).await;
        self.settle(since).await
    }

    /// Three versions are shipped while the shop is offline. Then it has 2 s of link, and 25 s without.
    pub async fn missed_releases(&mut self) -> Outcome {
        let since = now();
        self.go_offline().await;
        for _ in 0..3 {
            self.ship("").await;
        }
        let before = self.shop.device.link.connections();
        self.shop.mend_link();
        until("the device connects", async || self.shop.device.link.connections() > before).await;
        sleep(Duration::from_secs(2)).await;
        self.outage(25).await;
        self.settle(since).await
    }

    /// The link falls for 30 s as the first old pod stops. The agent and the hub are killed then too.
    pub async fn cut_during_swap(&mut self) -> Outcome {
        let since = now();
        self.ship("").await;
        let has_lost = |shape: Shape| self.shop.pods.events(&shape.name(), since).iter().any(|(_, it)| it == "lost");
        within(PATIENCE, "a pod has stopped", async || Shape::ALL.into_iter().any(has_lost)).await;
        self.shop.cut_link();
        if self.kind == Kind::WithHoldfast {
            self.shop.device.run("kill -9 $(cat /run/edge.pid)").await.success();
            self.shop.site.cloud.restart().await;
        }
        self.outage(30).await;
        self.settle(since).await
    }

    /// A version lacks its image or its Secret, and is undone after 20 s.
    pub async fn undo_flawed(&mut self, flaw: &str) -> Outcome {
        let since = now();
        self.ship(flaw).await;
        sleep(Duration::from_secs(20)).await;
        self.undo().await;
        self.delete_stuck_pod().await;
        self.settle(since).await
    }

    /// A version never turns ready, and the link falls for 45 s before the undo. The workloads fall back after 10 s.
    pub async fn broken_version(&mut self) -> Outcome {
        let (since, admin) = (now(), self.shop.site.admin.clone());
        let annotate = async |value: Value| {
            for shape in Shape::ALL {
                let patch = json!({ "metadata": { "annotations": { "holdfast.io/fall-back-after": value } } });
                admin.patch(&shape.path(), &patch).await.ok();
            }
        };
        annotate("10s".into()).await;
        self.ship("-broken").await;
        within(PATIENCE, "it has started everywhere", async || {
            let pods = futures::future::join_all(Shape::ALL.map(|it| it.pods(&admin))).await.concat();
            let is_broken = |pod: &&Value| pod["spec"]["containers"][0]["image"].as_str().unwrap().contains("broken");
            pods.iter().filter(is_broken).filter(|pod| pod["status"]["phase"] == "Running").count() == Shape::ALL.len()
        })
        .await;
        self.outage(45).await;
        self.undo().await;
        self.delete_stuck_pod().await;
        let outcome = self.settle(since).await;
        annotate(Value::Null).await;
        outcome
    }

    /// kube-proxy and DNS get new images, and the link falls during the download, for 45 s with a power cut.
    pub async fn update_addons(&mut self) -> Outcome {
        let (since, bases) = (now(), self.shop.site.images.clone());
        let registry = self.shop.registry().await;
        let images = [registry.push(&bases[0], "kube-proxy").await, registry.push(&bases[1], "dns").await];
        let (site, secrets) = (&self.shop.site, json!([{ "name": PULL_SECRET }]));
        let set_image = async |daemon_set, name, image: &str| {
            let spec = json!({ "containers": [{ "name": name, "image": image }], "imagePullSecrets": secrets });
            let patch =
                json!({ "spec": { "updateStrategy": { "type": "RollingUpdate" }, "template": { "spec": spec } } });
            site.cluster
                .run("kubectl", &["-n=kube-system", "patch", daemon_set, "-p", &patch.to_string()])
                .await
                .success();
        };
        if self.kind == Kind::WithHoldfast {
            let dns = json!({ "image": images[1], "pullSecrets": secrets });
            site.cluster.install(&json!({ "kubelet": { "enabled": true }, "dns": dns, "replicas": 0 })).await;
        } else {
            set_image("daemonset/holdfast-dns", "coredns", &images[1]).await;
        }
        set_image("daemonset/kube-proxy", "kube-proxy", &images[0]).await;
        self.until_downloading().await;
        self.shop.cut_link();
        self.shop.device.cut_power();
        self.shop.device.power_on();
        self.outage(45).await;
        within(PATIENCE, "both run their new images", async || {
            let pods = self.shop.site.admin.items("/api/v1/namespaces/kube-system/pods").await;
            let runs = |pod: &Value, image: &String| {
                pod["spec"]["containers"][0]["image"] == **image
                    && pod["status"]["containerStatuses"][0]["ready"] == true
            };
            pods.len() == 2 && images.iter().all(|image| pods.iter().any(|pod| runs(pod, image)))
        })
        .await;
        self.settle(since).await
    }
}

/// Adds up the gaps between two sales in which one was lost, or in which the buyer itself was down.
fn closed(sales: &[(Moment, String)], since: Moment) -> Duration {
    let (mut total, mut last_sale, mut has_lost) = (Duration::ZERO, since, false);
    for (time, version) in sales {
        if version == "lost" {
            has_lost = true;
            continue;
        }
        let gap = time.saturating_sub(std::mem::replace(&mut last_sale, *time));
        if std::mem::take(&mut has_lost) || gap > Duration::from_secs(2) {
            total += gap;
        }
    }
    total
}
