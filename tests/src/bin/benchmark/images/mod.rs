//! What an image costs on the link and in the agent's memory, with a real containerd, beside one that pulls directly.

pub mod fleet;
pub mod links;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use holdfast_tests::images::registry::{Kind, Registry};
use holdfast_tests::images::{Image, Packing, noise};
use holdfast_tests::node::device::Device;
use holdfast_tests::node::{Pace, Site, TLS_REGISTRY, image, in_private_network};
use holdfast_tests::tools::{cache, output_of};
use holdfast_tests::within;
use serde_json::json;

use crate::report::{bytes, row, table, time, timed};

const PATIENCE: Duration = Duration::from_secs(900);
const GIGABYTE: usize = 1_000_000_000;

/// Installs a release into the cache, unless it is there, and gives `part` of it as a layer.
fn layer_of(name: &str, part: &str, install: impl Fn(&Path) -> Command) -> Vec<u8> {
    let (prefix, archive) = (cache().join(name), cache().join(format!("{name}.tar")));
    if !archive.exists() {
        output_of(&mut install(&prefix)).unwrap();
        output_of(Command::new("tar").arg("-chf").arg(&archive).arg("-C").arg(&prefix).args(["--sort=name", part]))
            .unwrap();
    }
    std::fs::read(archive).unwrap()
}

/// With its libraries and its compiled files, as `pip install` leaves it.
fn django(version: &str) -> Vec<u8> {
    layer_of(&format!("django-{version}"), ".", |prefix| {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", &format!("django=={version}"), "--target"]).arg(prefix);
        pip
    })
}

fn kubectl(version: &str) -> Vec<u8> {
    layer_of(&format!("kubectl-{version}"), "bin/kubectl", |prefix| {
        let mut conda = Command::new("micromamba");
        conda
            .args([
                "create",
                "--quiet",
                "--yes",
                "--channel=conda-forge",
                &format!("kubernetes-client={version}"),
                "--prefix",
            ])
            .arg(prefix);
        conda
    })
}

struct Bench {
    registry: Registry,
    device: Device,
    site: Site,
}

impl Bench {
    /// Pushes a layer on top of BusyBox, which the device has.
    async fn push(&self, name: &str, layer: &[u8], packing: Packing) -> String {
        let (base, settings) = image::unpack(&image::busybox());
        self.registry.push(name, &Image::mixed(&[(&base, Packing::Plain), (layer, packing)], settings)).await
    }

    /// Gives the bytes that containerd takes from the registry itself. It keeps nothing of them.
    async fn pull_directly(&self, name: &str) -> u64 {
        let (before, ca) = (self.registry.link.bytes(), self.site.cluster.path("ca.crt"));
        let fetch = format!("ctr -n direct content fetch --tlscacert {} {name}", ca.display());
        self.device.run(&format!("{fetch} >/dev/null && ctr -n direct images rm --sync {name}")).await.success();
        self.registry.link.bytes() - before
    }

    /// Gives the bytes on the link from the making of a pod until it is ready, and the time.
    async fn run_pod(&self, name: &str) -> (u64, Duration) {
        let (admin, before) = (&self.site.admin, self.device.link.bytes());
        let spec = json!({ "nodeName": "shop", "containers": [{ "name": "main", "image": name }] });
        let pod = admin
            .post("/api/v1/namespaces/default/pods", &json!({ "metadata": { "generateName": "pod-" }, "spec": spec }))
            .await
            .ok();
        let path = format!("/api/v1/namespaces/default/pods/{}", holdfast_tests::api::name(&pod));
        let ((), took) =
            timed(within(PATIENCE, "it is ready", async || self.site.readiness(&path).await == "True")).await;
        (self.device.link.bytes() - before, took)
    }

    async fn compare(&self, title: &str, name: &str, layer: &[u8]) {
        let name = self.push(name, layer, Packing::Gzip).await;
        let direct = self.pull_directly(&name).await;
        let (ours, took) = self.run_pod(&name).await;
        row(title, &[bytes(direct), bytes(ours), format!("{:.1}%", 100.0 * ours as f64 / direct as f64), time(took)]);
    }

    /// Gives a figure of the agent's memory.
    async fn memory(&self, name: &str) -> String {
        let line = self.device.run(&format!("grep {name} /proc/$(cat /run/edge.pid)/status")).await.success();
        bytes(line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024)
    }

    async fn measure_memory(&self) {
        table(&["The agent's memory", "Peak so far", "Afterwards", "On the link", "Until the pod is ready"]);
        row("Before", &[self.memory("VmHWM").await, self.memory("VmRSS").await]);
        for (version, title) in [("1", "A layer of 1 GB"), ("2", "A patch for it")] {
            let layer = image::layer_with(version, noise(1, GIGABYTE));
            let name = self.push(&format!("large:{version}"), &layer, Packing::Zstd).await;
            drop(layer);
            let (cost, took) = self.run_pod(&name).await;
            tokio::time::sleep(Duration::from_secs(15)).await;
            row(title, &[self.memory("VmHWM").await, self.memory("VmRSS").await, bytes(cost), time(took)]);
        }
    }
}

pub fn measure() {
    let releases = [
        ("Django 5.2.5, with nothing in common", "django:1", django("5.2.5")),
        ("Django 5.2.5 to 5.2.6", "django:2", django("5.2.6")),
        ("kubectl 1.34.0, with nothing in common", "kubectl:1", kubectl("1.34.0")),
        ("kubectl 1.34.0 to 1.34.3", "kubectl:2", kubectl("1.34.3")),
        ("20 MB that do not compress", "noise:1", image::layer_with("1", noise(2, 20_000_000))),
    ];
    in_private_network(async |network| {
        let site = Site::start(network, Pace::Usual).await;
        let registry = Registry::start(&site.cluster, TLS_REGISTRY, Kind::Open).await;
        let bench = Bench { registry, device: site.edge_device().await, site };
        bench.run_pod(image::NAME).await;
        let idle = bench.memory("VmRSS").await;
        table(&["A layer", "Direct", "Holdfast", "Share", "Until the pod is ready"]);
        for (title, name, layer) in &releases {
            bench.compare(title, name, layer).await;
        }
        println!("\nThe agent had {idle} before its first image.");
        bench.measure_memory().await;
    });
}
