//! Images over the link, with a stock kubelet and containerd and a real registry.

use std::time::Duration;

use holdfast_proto::images::Digest;
use holdfast_tests::cloud::join_token;
use holdfast_tests::images::registry::{Kind, LOGIN, PULL_SECRET, Registry};
use holdfast_tests::images::{ARCHITECTURE, Image, Packing, noise};
use holdfast_tests::node::device::Device;
use holdfast_tests::node::machine::{self, Machine};
use holdfast_tests::node::{GATEWAY, Pace, REGISTRY, Site, TLS_REGISTRY, image, in_private_network};
use holdfast_tests::process::program;
use holdfast_tests::relay::{Mode, Relay};
use holdfast_tests::workloads::Shape;
use holdfast_tests::{until, within};
use serde_json::{Value, json};

const DEFAULT: &str = "/api/v1/namespaces/default";
const PATIENCE: Duration = Duration::from_secs(180);
const BALLAST: usize = 1_000_000;
/// Each start adds a line with its version to a file of the device.
const NOTE_START: &str = "trap exit TERM; echo $(cat /www/version) >>/out/starts; sleep 100000 & wait";

/// BusyBox, and a layer that differs from that of another version in a few bytes.
fn version(version: &str, packing: Packing) -> Image {
    let (base, settings) = image::unpack(&image::busybox());
    Image::new(&[&base, &image::layer_with(version, noise(1, BALLAST))], packing, settings)
}

fn pod_spec(image: &str) -> Value {
    let mounts = json!([{ "name": "out", "mountPath": "/out" }]);
    json!({
        "tolerations": [{ "operator": "Exists" }],
        "imagePullSecrets": [{ "name": PULL_SECRET }],
        "containers": [{ "name": "main", "image": image, "command": ["sh", "-c", NOTE_START], "volumeMounts": mounts }],
        "volumes": [{ "name": "out", "hostPath": { "path": "/run/out", "type": "DirectoryOrCreate" } }],
    })
}

/// Runs a pod on the node `shop`, and gives its `imageID`.
async fn run_pod(site: &Site, name: &str, image: &str) -> String {
    let mut spec = pod_spec(image);
    spec["nodeName"] = "shop".into();
    site.admin.post(&format!("{DEFAULT}/pods"), &json!({ "metadata": { "name": name }, "spec": spec })).await.ok();
    let path = format!("{DEFAULT}/pods/{name}");
    within(PATIENCE, &format!("{name} is ready"), async || site.readiness(&path).await == "True").await;
    site.admin.get(&path).await.ok()["status"]["containerStatuses"][0]["imageID"].as_str().unwrap().into()
}

async fn delete_pod(site: &Site, name: &str) {
    site.cluster.run("kubectl", &["delete", "pod", name]).await.success();
}

async fn until_started(device: &Device, versions: &[&str]) {
    let starts = async || device.run("cat /run/out/starts").await.stdout;
    within(PATIENCE, &format!("{versions:?} have started"), async || {
        starts().await.lines().eq(versions.iter().copied())
    })
    .await;
}

async fn status(device: &Device) -> String {
    device.run("bin/holdfast-edge status").await.stdout
}

async fn crash(device: &Device) {
    device.run("kill -KILL $(grep -l '[e]cho ..cat /www/version' /proc/[0-9]*/cmdline | cut -d/ -f3)").await.success();
}

async fn latest_works_online_and_offline(site: &Site, registry: &Registry, device: &mut Device) {
    let (name, repository) = (registry.name("till:latest"), registry.name("till"));
    let other = Image::of(&[&noise(2, BALLAST)]);
    let first =
        registry.push_index("till:latest", &[("s390x", &other), (ARCHITECTURE, &version("1", Packing::Gzip))]).await;
    let before = device.link.bytes();
    assert_eq!(run_pod(site, "till", &name).await, format!("{repository}@{first}"));
    let cost = (device.link.bytes() - before) as usize;
    assert!((BALLAST..BALLAST * 11 / 10).contains(&cost), "the layer that containerd has must not cross: {cost}");

    let second = version("2", Packing::Zstd);
    registry.push("till:latest", &second).await;
    let before = device.link.bytes();
    crash(device).await;
    until_started(device, &["1", "2"]).await;
    assert!(((device.link.bytes() - before) as usize) < BALLAST / 20);
    until("the pod has the registry's digest", async || {
        let pod = site.admin.get(&format!("{DEFAULT}/pods/till")).await.ok();
        pod["status"]["containerStatuses"][0]["imageID"] == format!("{repository}@{}", second.digest())
    })
    .await;
    assert!(!status(device).await.contains("at each start"));

    let connections = registry.link.connections();
    device.link.set(Mode::Cut);
    device.cut_power();
    device.power_on();
    until_started(device, &["2"]).await;
    let id = Digest::of(&second.blobs[0]);
    let remove = format!("ctr -n k8s.io images rm --sync {id} $(ctr -n k8s.io images ls -q | grep {repository})");
    device.run(&remove).await.success();
    assert!(!status(device).await.contains("is not on this device"), "the store has it");
    crash(device).await;
    until_started(device, &["2", "2"]).await;
    assert_eq!(registry.link.connections(), connections, "containerd has gone to the registry");

    device.link.set(Mode::Up);
    let by_digest = format!("{repository}@{first}");
    assert_eq!(run_pod(site, "by-digest", &by_digest).await, by_digest);
    for name in ["till", "by-digest"] {
        delete_pod(site, name).await;
    }
}

/// The download takes longer than containerd and the kubelet would wait for anything, and the link falls meanwhile.
async fn a_release_is_downloaded_while_the_old_pod_runs(site: &Site, registry: &Registry, device: &Device) {
    device.run("rm /run/out/starts").await.success();
    let shape = Shape::DaemonSet;
    shape
        .create(&site.admin, &shape.manifest(pod_spec(&registry.push("till:3", &version("3", Packing::Gzip)).await)))
        .await;
    let path = async || format!("{DEFAULT}/pods/{}", holdfast_tests::api::name(&shape.pods(&site.admin).await[0]));
    until_started(device, &["3"]).await;
    until("it is ready", async || site.readiness(&path().await).await == "True").await;
    let (base, settings) = image::unpack(&image::busybox());
    let next = Image::new(&[&base, &image::layer_with("4", noise(4, 300_000))], Packing::Gzip, settings);
    let slow = Mode::Slow { bits_per_second: 64_000, round_trip: Duration::from_millis(100) };
    device.link.set(slow);
    let before = device.link.bytes();
    shape.ship(&site.admin, &pod_spec(&registry.push("till:4", &next).await)).await;
    until("a third has crossed", async || device.link.bytes() > before + 130_000).await;
    let shown = status(device).await;
    assert!(
        shown.lines().any(|it| it.contains("Downloading default/daemonset-") && it.contains(" kB of 30")),
        "{shown}"
    );
    device.link.set(Mode::Cut);
    until("it waits", async || status(device).await.contains("Waiting 10.200")).await;
    until_started(device, &["3"]).await;
    device.link.set(slow);
    until_started(device, &["3", "4"]).await;
    assert!(device.link.bytes() < before + 400_000, "{}", device.link.bytes() - before);
    device.link.set(Mode::Up);
}

async fn the_store_gives_way_before_its_disk_is_full(site: &Site, registry: &Registry, device: &Device) {
    const STORE: &str = "/var/lib/holdfast/images";
    let (base, settings) = image::unpack(&image::busybox());
    let run = async |name: &str, size| {
        let layer = image::layer_with(name, noise(size as u64, size));
        run_pod(
            site,
            name,
            &registry.push(&format!("{name}:1"), &Image::new(&[&base, &layer], Packing::Gzip, settings.clone())).await,
        )
        .await
    };
    let free = async || device.run(&format!("stat -f -c %a {STORE}")).await.success().trim().parse::<u64>().unwrap();
    device.run(&format!("mount -t tmpfs -o nr_blocks=1000 tmpfs {STORE}")).await.success();
    run("small", BALLAST).await;
    run("large", 4 * BALLAST).await;
    assert!(status(device).await.contains("/large:1: the store has no room for it"));
    assert!((150..800).contains(&free().await));
    device.run(&format!("cat /dev/zero >{STORE}/other")).await;
    until("it has made room", async || free().await >= 150).await;
    device.run(&format!("umount {STORE}")).await.success();
}

async fn a_registry_in_the_site_is_asked_directly(site: &Site, device: &Device) {
    let in_site = Registry::start(&site.cluster, ([127, 0, 0, 1], 0).into(), Kind::Plain).await;
    let name = in_site.push("sign:1", &version("5", Packing::Gzip)).await;
    site.admin.patch(&format!("{DEFAULT}/secrets/{PULL_SECRET}"), &in_site.secret(LOGIN)).await.ok();
    // It moves from the hub's loopback to the device's.
    let (address, config) = (in_site.link.address, in_site.storage.with_file_name("config.yaml"));
    drop(in_site);
    let serve = format!("REGISTRY_HTTP_ADDR={address} docker-registry serve {} >registry.log 2>&1 &", config.display());
    device.run(&serve).await.success();
    until("it serves", async || device.run(&format!("busybox wget -O- http://{address}/")).await.code == Some(0)).await;
    let before = device.link.bytes();
    run_pod(site, "sign", &name).await;
    assert!(((device.link.bytes() - before) as usize) < BALLAST / 10);
    assert!(status(device).await.contains(&format!("Direct {address}/sign: containerd pulls it by itself")));
}

#[test]
fn pods_get_their_images_over_the_link() {
    in_private_network(async |network| {
        let site = Site::start(network, Pace::Usual).await;
        let registry = Registry::start(&site.cluster, TLS_REGISTRY, Kind::Basic).await;
        site.admin.post(&format!("{DEFAULT}/secrets"), &registry.secret(LOGIN)).await.ok();
        let mut device = site.edge_device().await;
        latest_works_online_and_offline(&site, &registry, &mut device).await;
        a_release_is_downloaded_while_the_old_pod_runs(&site, &registry, &device).await;
        the_store_gives_way_before_its_disk_is_full(&site, &registry, &device).await;
        a_registry_in_the_site_is_asked_directly(&site, &device).await;
    });
}

#[test]
fn a_device_that_reaches_only_the_hub_joins_and_keeps_its_owners_mirror() {
    machine::debian();
    in_private_network(async |network| {
        let site = Site::start(network, Pace::Usual).await;
        let registry = Registry::start(&site.cluster, TLS_REGISTRY, Kind::Open).await;
        let (base, settings) = image::unpack(&image::sleeper("pause"));
        let pause = registry
            .push("pause:1", &Image::new(&[&image::layer_with("", Vec::new()), &base], Packing::Gzip, settings))
            .await;
        let owners = Registry::start(&site.cluster, REGISTRY, Kind::Plain).await;
        site.admin.post(&format!("{DEFAULT}/secrets"), &owners.secret(LOGIN)).await.ok();

        let machine = Machine::start(&site, "shop").await;
        machine.copy_in(&program("holdfast-edge"));
        let link = Relay::at((GATEWAY, 0).into(), site.cloud.address).await;
        let only_hub = format!(
            "-p tcp -d {GATEWAY} -m multiport ! --dports {},{} -j REJECT",
            link.address.port(),
            REGISTRY.port()
        );
        let prepare = format!(
            "sed -i 's|{}|{pause}|' /etc/containerd/config.toml; systemctl restart containerd; iptables -A OUTPUT {only_hub}",
            image::NAME
        );
        machine.run(&prepare).await.success();
        let files = async || machine.run("find /etc/containerd; cat /etc/containerd/config.toml").await.success();
        let before = files().await;
        let token = join_token(&site.cluster, "shop", &["--kubelet"]).await;
        let join = format!("./holdfast-edge join --cloud wss://{} --token {token}", link.address);
        until("containerd is up", async || machine.run(&format!("{join} --dry-run")).await.code == Some(0)).await;
        machine.run(&join).await.success();
        assert!(machine.run(&join).await.success().contains("Nothing had to change"));

        run_pod(&site, "till", &registry.push("till:1", &version("1", Packing::Gzip)).await).await;
        let (crossed, other) = (link.bytes(), image::layer_with("2", noise(2, BALLAST)));
        run_pod(&site, "sign", &owners.push("sign:1", &Image::new(&[&base, &other], Packing::Gzip, json!({}))).await)
            .await;
        assert!(((link.bytes() - crossed) as usize) < BALLAST / 10, "it has come from the owner's mirror");

        machine.run("./holdfast-edge reset").await.success();
        assert_eq!(files().await, before);

        // What the owner adds afterwards is the owner's.
        site.cluster.run("kubectl", &["delete", "edgenode", "shop"]).await.success();
        let token = join_token(&site.cluster, "shop", &["--kubelet"]).await;
        machine.run(&format!("./holdfast-edge join --cloud wss://{} --token {token}", link.address)).await.success();
        let default = "/etc/containerd/certs.d/_default/hosts.toml";
        let added =
            format!("echo '[host.\"http://peer\"]' >>{default}; ./holdfast-edge reset >/dev/null; cat {default}");
        assert_eq!(machine.run(&added).await.success().trim(), "[host]\n[host.\"http://peer\"]");
    });
}
