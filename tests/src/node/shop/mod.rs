//! A shop: a device with kube-proxy and CoreDNS as pods, and a till that buys several times a second. Each scenario
//! gives what it has seen, so that the test can judge it and the benchmark can print it.

mod workload;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::device::Device;
use super::registry::{self, PULL_SECRET, Registry};
use super::{Pace, PrivateNetwork, Site, image};
use crate::process::Process;
use crate::relay::Mode;
use crate::{until, within};

pub use self::workload::{Moment, Workload, now};
pub use super::addons::{OUTSIDE_ADDRESS, OUTSIDE_NAME};

pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// For what may never happen.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// If two databases get traffic, this many sales in a row all but surely reach both.
const RUN: usize = 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    WithHoldfast,
    /// Its kubelet, kube-proxy and CoreDNS talk straight to the apiserver.
    Direct,
}

#[derive(Debug)]
pub struct Tally {
    pub lost: usize,
    pub tried: usize,
}

/// From the probe on. `None` if it has not happened within [`PATIENCE`].
pub type Delay = Option<Duration>;

#[derive(Debug)]
pub struct Reopening {
    pub after_power_on: Duration,
    /// After the till had started and a database had passed its probe.
    pub after_ready: Duration,
}

pub struct Shop {
    pub pods: Workload,
    pub device: Device,
    /// Whether each scenario kills the edge at some point.
    pub kills_edge: bool,
    /// Once a version has been shipped.
    registry: Option<Registry>,
    resolver: Process,
    pub site: Site,
}

/// The first result within [`PATIENCE`].
async fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let (start, mut found) = (Instant::now(), None);
    until("its patience ends", async || {
        found = look();
        found.is_some() || start.elapsed() > PATIENCE
    })
    .await;
    found
}

impl Shop {
    pub async fn open(network: PrivateNetwork, kind: Kind) -> Self {
        let mut site = Site::start(network, Pace::Quick).await;
        site.install_addons().await;
        let resolver = site.start_resolver().await;
        let (device, node) = match kind {
            Kind::WithHoldfast => (site.edge_device().await, "shop"),
            Kind::Direct => {
                site.bind_dns_without_edge().await;
                (site.direct_device().await, "direct")
            }
        };
        let shop = Self {
            pods: Workload::deploy(&site, node).await,
            device,
            kills_edge: false,
            registry: None,
            resolver,
            site,
        };
        shop.settle().await;
        shop
    }

    /// Starts it when it is first needed.
    pub async fn registry(&mut self) -> &Registry {
        if self.registry.is_none() {
            let registry = Registry::start(&self.site).await;
            if self.device.link.mode() == Mode::Cut {
                registry.link().set(Mode::Cut);
            }
            self.registry = Some(registry);
        }
        self.registry.as_ref().unwrap()
    }

    /// Gives the databases a new image.
    pub async fn ship(&mut self, version: &str) {
        let image = self.registry().await.push(&image::busybox(), version).await;
        let spec =
            json!({ "containers": [{ "name": "db", "image": image }], "imagePullSecrets": [{ "name": PULL_SECRET }] });
        let patch = json!({ "spec": { "template": { "spec": spec } } }).to_string();
        self.site.cluster.run("kubectl", &["patch", "statefulset/db", "-p", &patch]).await.success();
    }

    /// The lines of `holdfast-edge status` about updates.
    pub async fn updates(&self) -> Vec<String> {
        let status = self.device.run("bin/holdfast-edge status").await.stdout;
        let section = status.lines().skip_while(|line| *line != "Updates:").skip(1);
        section.take_while(|line| !line.is_empty()).map(|line| line.trim().into()).collect()
    }

    /// The device's resolver and the registry go with it.
    pub fn cut_link(&mut self) {
        self.registry.iter().for_each(|registry| registry.link().set(Mode::Cut));
        self.device.link.set(Mode::Cut);
        self.resolver.signal(Signal::SIGSTOP);
    }

    pub fn mend_link(&mut self) {
        self.registry.iter().for_each(|registry| registry.link().set(registry::SLOW));
        self.device.link.set(Mode::Up);
        self.resolver.signal(Signal::SIGCONT);
    }

    /// Waits until all is as it was before the outage.
    pub async fn restore_link(&mut self) {
        self.mend_link();
        self.settle().await;
    }

    async fn settle(&self) {
        let limit = Duration::from_secs(150);
        within(limit, "the cluster has both databases", async || {
            self.in_cluster().await.len() == 2 && self.in_cluster().await == self.addresses()
        })
        .await;
        let since = now();
        within(limit, "both databases sell", async || {
            let sales = self.pods.sales(since);
            let last: Vec<_> = sales.iter().rev().take(RUN).map(|(_, seller)| &**seller).collect();
            last.len() == RUN && !last.contains(&"lost") && last.contains(&"db-0") && last.contains(&"db-1")
        })
        .await;
    }

    /// Those of both databases, sorted.
    pub fn addresses(&self) -> Vec<String> {
        let mut addresses = ["db-0", "db-1"].map(|it| self.pods.address(it));
        addresses.sort();
        addresses.into()
    }

    /// This shop's addresses that the cluster takes for ready, sorted.
    async fn in_cluster(&self) -> Vec<String> {
        let slices = self.site.admin.items(&format!("{SLICES}?labelSelector=kubernetes.io/service-name=db")).await;
        let endpoints = slices.iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
        let address = |endpoint: &Value| endpoint["addresses"][0].as_str().unwrap().to_owned();
        let own = endpoints.filter(|it| it["nodeName"] != "kiosk");
        let mut ready: Vec<_> = own.filter(|it| it["conditions"]["ready"] == true).map(address).collect();
        ready.sort();
        ready
    }

    /// `kill -9`. Waits until kube-proxy and CoreDNS, which back off, watch again.
    async fn kill_edge(&self) {
        if !self.kills_edge {
            return;
        }
        let edge = async || self.device.run("cat /run/edge.pid").await.success();
        let old = edge().await;
        self.device.run(&format!("kill -9 {old}")).await.success();
        until("another edge runs", async || edge().await != old).await;
        // Services, slices, and its Node or the namespaces; kube-proxy has ServiceCIDRs too.
        let of_kube_proxy = if self.site.cluster.minor_version().await >= 33 { 4 } else { 3 };
        within(Duration::from_secs(150), "kube-proxy and CoreDNS watch again", async || {
            let sockets = self.device.run("ss -Htnp state established dport = :10443").await.success();
            sockets.matches("kube-proxy").count() >= of_kube_proxy && sockets.matches("coredns").count() >= 3
        })
        .await;
    }

    /// After a further run of sales.
    pub async fn tally(&self, since: Moment) -> Tally {
        let start = now();
        until("the till has gone on", async || self.pods.sales(start).len() >= RUN).await;
        let sales = self.pods.sales(since);
        Tally { lost: sales.iter().filter(|(_, seller)| seller == "lost").count(), tried: sales.len() }
    }

    async fn outlast_grace_period(&mut self) {
        self.cut_link();
        self.kill_edge().await;
        until("the cluster takes the databases for not ready", async || self.in_cluster().await.is_empty()).await;
    }

    /// The link falls for longer than the node's grace period, and returns.
    pub async fn outage(&mut self) -> Tally {
        let since = now();
        self.outlast_grace_period().await;
        self.restore_link().await;
        self.tally(since).await
    }

    /// Long after it fell, the link carries a connection for one second. It stays down afterwards.
    pub async fn flicker(&mut self) -> Tally {
        let since = now();
        self.outlast_grace_period().await;
        let before = self.device.link.connections();
        self.device.link.set(Mode::Up);
        until("the device connects", async || self.device.link.connections() > before).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.cut_link();
        self.kill_edge().await;
        self.tally(since).await
    }

    /// `None` if nothing is sold within [`PATIENCE`] of the pods' start.
    pub async fn reboot(&mut self) -> Option<Reopening> {
        self.device.cut_power();
        let power_on = now();
        self.device.power_on();
        let is_ready = || {
            let database = ["db-0", "db-1"].iter().filter_map(|it| self.pods.first_probe(it, true, power_on)).min();
            database.zip(self.pods.till_start(power_on)).map(|(database, till)| database.max(till))
        };
        let ready = eventually(is_ready).await?;
        let first_sale = || self.pods.sales(power_on).into_iter().find(|(_, seller)| seller != "lost");
        let (sold, _) = eventually(first_sale).await?;
        let has_both = || ["db-0", "db-1"].map(|name| self.pods.sales(sold).iter().any(|(_, seller)| seller == name));
        eventually(|| (has_both() == [true; 2]).then_some(())).await?;
        self.kill_edge().await;
        Some(Reopening { after_power_on: sold - power_on, after_ready: sold.saturating_sub(ready) })
    }

    /// Until its last sale.
    pub async fn fail_probe(&self) -> Delay {
        let since = now();
        self.pods.set_ready("db-1", false);
        let probe = eventually(|| self.pods.first_probe("db-1", false, since)).await?;
        let last_sale = || {
            let sales = self.pods.sales(probe);
            let last = sales.iter().rposition(|(_, seller)| seller != "db-0");
            (sales.len() - last.unwrap_or_default() > RUN).then(|| last.map_or(probe, |last| sales[last].0))
        };
        eventually(last_sale).await?;
        self.kill_edge().await;
        Some(eventually(last_sale).await? - probe)
    }

    /// Until its first sale.
    pub async fn pass_probe(&self) -> Delay {
        let since = now();
        self.pods.set_ready("db-1", true);
        let probe = eventually(|| self.pods.first_probe("db-1", true, since)).await?;
        let (sold, _) = eventually(|| self.pods.sales(probe).into_iter().find(|(_, seller)| seller == "db-1")).await?;
        Some(sold - probe)
    }

    /// A database is not ready when the link falls, and turns ready afterwards.
    pub async fn turn_ready_offline(&mut self) -> Delay {
        self.fail_probe().await.expect("online, a pod that is not ready loses its traffic");
        until("the cluster knows", async || self.in_cluster().await.len() == 1).await;
        self.cut_link();
        self.kill_edge().await;
        self.pass_probe().await
    }

    /// What the till gets for a list at `server`, with its token and its CA.
    pub async fn read_api(&self, server: &str, resource: &str) -> String {
        let files = "/var/run/secrets/kubernetes.io/serviceaccount";
        let credentials = format!("--token $(cat {files}/token) --certificate-authority {files}/ca.crt");
        let path = format!("/api/v1/namespaces/default/{resource}");
        self.pods
            .till
            .run(&format!("busybox timeout 10 kubectl --server {server} {credentials} get --raw {path}"))
            .await
    }

    /// The addresses that the till gets for a name, sorted.
    pub async fn look_up(&self, name: &str) -> Vec<String> {
        let answer = self.pods.till.run(&format!("busybox nslookup -type=a -timeout=2 {name}.")).await;
        let mut addresses: Vec<_> =
            answer.lines().filter_map(|line| line.strip_prefix("Address: ")).map(Into::into).collect();
        addresses.sort();
        addresses
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let sales = self.pods.sales(now().saturating_sub(Duration::from_secs(5)));
            eprintln!("--- the last sales\n{sales:?}");
        }
    }
}
