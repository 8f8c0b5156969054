//! A shop in a virtual machine: a till, a database, scales on the host's network, and a scanner with a device plugin.

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use futures::FutureExt;
use holdfast_tests::cloud::join_token;
use holdfast_tests::node::vm::{Boot, Cable, PATIENCE, Vm};
use holdfast_tests::node::{GATEWAY, Pace, PrivateNetwork, Site, image};
use holdfast_tests::process::{Process, optimized_agent, run};
use holdfast_tests::relay::{Mode, Relay};
use holdfast_tests::{released, repository, within};
use serde_json::{Value, json};

pub const PACKAGE: &str = "new.deb";
pub const RELEASED_PACKAGE: &str = "released.deb";
pub const UNUSED_IMAGE: &str = "example.com/unused:1";
pub const NODE: &str = "/api/v1/nodes/shop";
pub const NODE_PORTS: [u16; 2] = [30080, 30081];
const PLUGIN_IMAGE: &str = "example.com/plugin:1";
/// Each is a file that a pod makes when that works. They are in memory, so none is left from an earlier boot.
const SIGNS: [&str; 4] = ["till-to-db", "till-to-scales", "scales-to-db", "scanner"];
const DIAGNOSIS: &str = "date; holdfast-edge status | head -16; ip -brief address; ip route; df /; ls /run/shop
    journalctl -b -n 25 -u holdfast-edge -u holdfast-host -u holdfast-upgrader; journalctl -b -n 5 -u containerd
    journalctl -b -u kubelet | grep -v -e 'Unable to register' -e 'register node' -e 'link to the cloud is down' | tail -30";

pub fn report(what: &str, time: Duration) {
    holdfast_tests::show(&format!("{what}: {time:.0?}"));
}

pub struct Shop {
    pub vm: Vm,
    /// From the last power-on until all was working.
    pub last_opening: Duration,
    pub link: Relay,
    _resolver: Process,
    pub site: Site,
}

/// A loop that reaches each Service, and leaves a sign of it.
fn calls(caller: &str, services: &[&str]) -> String {
    let call = |name: &&str| {
        format!(
            "busybox timeout 5 wget -q -O /dev/null http://{name}.default.svc.cluster.local/ && : >/out/{caller}-to-{name} || echo >>/out/lost"
        )
    };
    format!("while sleep 2; do {}; done", services.iter().map(call).collect::<Vec<_>>().join("; "))
}

fn server(port: u16) -> String {
    format!("trap exit TERM; mkdir -p /www; echo ok >/www/index.html; httpd -p {port} -h /www")
}

impl Shop {
    pub async fn start(network: PrivateNetwork, boot: Boot) -> Self {
        let mut site = Site::start(network, Pace::Usual).await;
        site.install_dns().await;
        let mut build = Command::new(repository().join("deploy/deb/build"));
        build.arg(optimized_agent()).env("CARGO_TARGET_DIR", site.cluster.path("new"));
        let packages = [
            (run(build).await.success().trim().into(), PACKAGE),
            (released::LAST.package(&site.cluster.path("released")), RELEASED_PACKAGE),
        ];
        let packages = packages.map(|(built, name)| {
            std::fs::rename(built, site.cluster.path(name)).unwrap();
            site.cluster.path(name)
        });
        let plugin = image::of(PLUGIN_IMAGE, &[("/plugin", Path::new(env!("CARGO_BIN_EXE_device_plugin")))]);
        let images = vec![plugin, image::sleeper(UNUSED_IMAGE), image::kube_proxy().await];
        let files = [&packages[..], &[env!("CARGO_BIN_EXE_trial_migration").into()]].concat();
        let vm = Vm::start(&site, images, &files, boot).await;
        let link = Relay::at((GATEWAY, 10000).into(), site.cloud.address).await;
        Self { vm, last_opening: Duration::from_secs(90), link, _resolver: site.start_resolver().await, site }
    }

    /// If `work` fails, this prints what a person at the device would look at.
    pub async fn explaining_failure(&mut self, work: impl AsyncFnOnce(&mut Self)) {
        if let Err(panic) = AssertUnwindSafe(work(self)).catch_unwind().await {
            eprintln!("--- the machine\n{}", self.vm.run(DIAGNOSIS).await.stdout);
            std::panic::resume_unwind(panic);
        }
    }

    pub async fn run(&mut self, script: &str) -> String {
        self.vm.run(script).await.success()
    }

    pub async fn install(&mut self, package: &str) {
        self.run(&format!("apt-get install --yes ./{package} && sync")).await;
    }

    /// The README's line.
    pub async fn join_line(&self) -> String {
        let flags = ["--kubelet", "--print-join-command", "--cloud", &format!("wss://{}", self.link.address)];
        join_token(&self.site.cluster, "shop", &flags).await.trim().into()
    }

    pub async fn deploy(&self, name: &str, mut pod: Value) {
        pod["nodeSelector"] = json!({ "holdfast.io/edge": "true" });
        pod["tolerations"] = json!([{ "key": "holdfast.io/edge", "operator": "Exists" }]);
        let labels = json!({ "app": name });
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
        let deployment = json!({ "metadata": { "name": name }, "spec": spec });
        self.site.admin.post("/apis/apps/v1/namespaces/default/deployments", &deployment).await.ok();
    }

    pub async fn deploy_pods(&self) {
        let pod = |script: String| {
            let mounts = json!([{ "name": "out", "mountPath": "/out" }]);
            let container = json!({ "name": "main", "image": image::NAME, "command": ["sh", "-c", script], "volumeMounts": mounts });
            let volume = json!({ "name": "out", "hostPath": { "path": "/run/shop", "type": "DirectoryOrCreate" } });
            json!({ "containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 5 })
        };
        let mut database = pod(format!("{}; sleep 1000000 & wait", server(8080)));
        database["volumes"] = json!([{ "name": "out", "emptyDir": { "sizeLimit": "1Mi" } }]);
        let mut scales = pod(format!("{}; {}", server(8081), calls("scales", &["db"])));
        scales["hostNetwork"] = true.into();
        scales["dnsPolicy"] = "ClusterFirstWithHostNet".into();
        for (name, mut pod, port, node_port) in
            [("db", database, 8080, NODE_PORTS[0]), ("scales", scales, 8081, NODE_PORTS[1])]
        {
            pod["containers"][0]["readinessProbe"] =
                json!({ "httpGet": { "port": port }, "periodSeconds": 5, "timeoutSeconds": 10 });
            self.deploy(name, pod).await;
            let ports = json!([{ "port": 80, "targetPort": port, "nodePort": node_port }]);
            let spec = json!({ "type": "NodePort", "selector": { "app": name }, "ports": ports });
            let service = json!({ "metadata": { "name": name }, "spec": spec });
            self.site.admin.post("/api/v1/namespaces/default/services", &service).await.ok();
        }
        self.deploy("till", pod(calls("till", &["db", "scales"]))).await;

        let mut scanner = pod("while :; do : >/out/scanner; sleep 5; done".into());
        scanner["containers"][0]["resources"] = json!({ "limits": { "example.com/scanner": 1 } });
        self.deploy("scanner", scanner).await;
        let path = "/var/lib/kubelet/device-plugins";
        let plugin = json!({ "name": "main", "image": PLUGIN_IMAGE, "volumeMounts": [{ "name": "sockets", "mountPath": path }] });
        let volumes = json!([{ "name": "sockets", "hostPath": { "path": path } }]);
        self.deploy("plugin", json!({ "containers": [plugin], "volumes": volumes })).await;
    }

    /// Waits until each pod has done its work once more.
    pub async fn sells(&mut self) {
        self.run("rm -f /run/shop/*").await;
        self.vm.until("the shop sells", &format!("cd /run/shop && ls {}", SIGNS.join(" "))).await;
    }

    /// Cuts the power, and waits until the shop sells again.
    pub async fn boot(&mut self, boot: Boot) {
        let start = Instant::now();
        self.vm.power_on(boot).await;
        self.sells().await;
        self.last_opening = start.elapsed();
    }

    pub async fn until_status(&mut self, part: &str) {
        self.vm
            .until(
                &format!("status says `{part}`"),
                &format!("holdfast-edge status | tee /dev/stderr | grep -F '{part}'"),
            )
            .await;
    }

    pub async fn would_survive(&mut self) {
        self.until_status("this device would survive a reboot offline").await;
    }

    pub async fn until_condition(&self, kind: &str, status: &str, part: &str) {
        within(PATIENCE, &format!("{kind} is {status}, with `{part}`"), async || {
            let node = self.site.admin.get("/apis/holdfast.io/v1alpha1/edgenodes/shop").await.ok();
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            conditions
                .any(|it| it["type"] == kind && it["status"] == status && it["message"].to_string().contains(part))
        })
        .await;
    }

    /// The LAN stays.
    pub fn go_offline(&self) {
        self.link.set(Mode::Cut);
    }

    pub fn reconnect(&self) {
        self.link.set(Mode::Up);
    }

    /// Waits until the cluster has the node again.
    pub async fn go_online(&mut self) {
        self.reconnect();
        self.vm.set_cable(Cable::In).await;
        // As NTP would.
        self.run(&format!("date --set @{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_secs())).await;
        self.until_status("Link:   up").await;
        within(PATIENCE, "the node is Ready", async || self.site.readiness(NODE).await == "True").await;
        self.sells().await;
    }

    /// As `df` counts.
    pub async fn fill_disk(&mut self, percent: u8) {
        let fill = format!(
            "rm -f /filler; sync; set -- $(df --output=used,avail -B1 / | tail -1)
            fallocate -l $((($1 + $2) * {percent} / 100 - $1)) /filler && sync"
        );
        self.run(&fill).await;
    }
}
