//! The agent with a sealed data directory. The test stands in for the TPM; `vm` has one.

use std::fs;
use std::path::Path;

use base64::prelude::*;
use holdfast_agent::data_dir::DataDir;
use holdfast_agent::link::{Enrolment, PreflightClient, recovery};
use holdfast_tests::api::{Answer, Api};
use holdfast_tests::cloud::{self, approve_recovery};
use holdfast_tests::edge::{Edge, Setup};
use holdfast_tests::objects::{pod_spec, rule};
use holdfast_tests::office::{Office, message};
use holdfast_tests::process::run;
use holdfast_tests::relay::Mode;
use holdfast_tests::shim::Shim;
use holdfast_tests::until;
use serde_json::{Value, json};

use super::{Bench, DEFAULT, EDGE_NODES, Shop};

const SECRET: &str = "/api/v1/namespaces/default/secrets/till";
const DATA_KEY: [u8; 32] = [7; 32];

/// A shop that has one of each kind of secret on its disk, and no link.
struct Planted {
    bench: Bench,
    shop: Shop,
    office: Office,
    till: Api,
    values: Vec<String>,
    sales: Vec<String>,
}

fn files(directory: &Path) -> Vec<(String, Vec<u8>)> {
    let files = fs::read_dir(directory).unwrap().flatten().filter(|it| it.file_type().unwrap().is_file());
    files.filter_map(|it| Some((it.file_name().into_string().unwrap(), fs::read(it.path()).ok()?))).collect()
}

/// Does what `holdfast-edge unseal` does after a boot, and at first what `join` does.
fn boot_sealed(edge: &mut Edge) {
    edge.process.kill();
    let memory = edge.setup.home.join("memory");
    let _ = fs::remove_dir_all(&memory);
    fs::create_dir(&memory).unwrap();
    fs::write(memory.join("data.key"), DATA_KEY).unwrap();
    let _ = std::os::unix::fs::symlink(memory, edge.setup.data.join("unsealed"));
}

impl Planted {
    async fn start() -> Self {
        let bench = Bench::start(&[]).await;
        let (shop, office) = (bench.shop("a", &[]).await, bench.office("office").await);
        let (admin, cluster) = (&bench.world.admin, &bench.world.cluster);
        cluster.account("sender", &[rule("", "services/proxy", "create"), rule("", "events", "create")]).await;
        let token = bench.token_of_pod(&shop, "sender").await;
        admin.post(&format!("{DEFAULT}/secrets"), &json!({ "metadata": { "name": "till" } })).await.ok();
        let mut spec = pod_spec();
        (spec["nodeName"], spec["volumes"]) =
            ("a".into(), json!([{ "name": "it", "secret": { "secretName": "till" } }]));
        admin.post(&format!("{DEFAULT}/pods"), &json!({ "metadata": { "name": "till" }, "spec": spec })).await.ok();
        shop.until_exported(1).await;
        let till = Api::new(shop.kubelet.base.clone()).with_token(&token);
        let values = vec!["PRIVATE KEY".into(), token.rsplit('.').next().unwrap().into()];
        let mut planted = Self { bench, shop, office, till, values, sales: Vec::new() };
        planted.plant("first").await;
        planted
    }

    /// Gives the Secret a new value, and leaves a message and an Event waiting.
    async fn plant(&mut self, round: &str) {
        let (shop, password) = (&self.shop, BASE64_STANDARD.encode(format!("the {round} password")));
        // It is then large enough to become a sample.
        let data = json!({ "password": password, "more": "AAAA".repeat(200) });
        self.bench.world.admin.patch(SECRET, &json!({ "data": data })).await.ok();
        until("the kubelet has it", async || shop.kubelet.get(SECRET).await.text().contains(&password)).await;
        let event = |name: String| json!({ "metadata": { "name": name }, "involvedObject": { "namespace": "default", "name": name }, "message": format!("{name} note") });
        self.till.post(&format!("{DEFAULT}/events"), &event(format!("{round}-online"))).await.ok();
        shop.edge.cut().await;
        self.till.post(&format!("{DEFAULT}/events"), &event(round.into())).await.expect(202);
        let sale = format!("the {round} sale");
        Answer::of(message(&self.till, "office", sale.clone())).await.expect(202);
        self.values.extend([password, format!("{round} note"), sale.clone()]);
        self.sales.push(sale);
    }

    fn found_on_disk(&self) -> Vec<&String> {
        let files = files(&self.shop.edge.setup.data);
        // That key is in the clear by design. The test of the recovery shows what it is good for.
        let files = files.iter().filter(|(name, _)| name != "recovery.key");
        let texts: Vec<_> = files.map(|(_, content)| String::from_utf8_lossy(content)).collect();
        self.values.iter().filter(|value| texts.iter().any(|text| text.contains(*value))).collect()
    }

    async fn serves_and_delivers_all(&mut self) {
        let address = self.shop.kubelet.base.trim_start_matches("https://").parse().unwrap();
        self.shop.kubelet = self.shop.edge.as_kubelet(address);
        let (admin, shop) = (&self.bench.world.admin, &self.shop);
        assert_eq!(shop.kubelet.get(SECRET).await.ok(), admin.get(SECRET).await.ok());
        assert_eq!(shop.edge.status().await["events"]["waiting"], 1);
        until("it has read its outbox", async || {
            let waiting = shop.edge.status().await["outbox"]["waiting"].take();
            assert_ne!(waiting, 0);
            waiting == 1
        })
        .await;
        shop.edge.reconnect().await;
        shop.until_delivered().await;
        assert_eq!(self.office.bodies(), self.sales);
        until("the Event has arrived", async || shop.edge.status().await["events"]["waiting"] == 0).await;
        assert!(!shop.edge.process.log().contains("damaged"));
    }

    async fn edge_node(&self) -> Value {
        self.bench.world.admin.get(&format!("{EDGE_NODES}/a")).await.ok()
    }

    /// Gives `spec.recovery`, once it has another key than `before`.
    async fn new_recovery(&self, before: &Value) -> Value {
        let stored = async || self.edge_node().await["spec"]["recovery"].take();
        until("the EdgeNode has a new recovery key", async || stored().await["keySha256"] != before["keySha256"]).await;
        stored().await
    }

    async fn set_recovery(&self, recovery: &Value) {
        self.bench
            .world
            .admin
            .patch(&format!("{EDGE_NODES}/a"), &json!({ "spec": { "recovery": recovery } }))
            .await
            .ok();
    }

    /// Has a disk ask, and gives the condition that shows so.
    async fn ask_in_vain(&self, disk: &DataDir) -> Value {
        assert!(self.recover(disk).await.unwrap_err().contains("must approve"));
        self.until_requested("True").await;
        self.recovery_condition().await
    }

    async fn until_requested(&self, status: &str) {
        until("the condition shows it", async || self.recovery_condition().await["status"] == status).await;
    }

    /// Ends the agent, as a boot without its TPM does.
    async fn go_down(&mut self) {
        self.shop.edge.process.kill();
        self.shop.edge.link.set(Mode::Up);
        until("it is down", async || self.edge_node().await["status"]["link"] == "Down").await;
    }

    async fn start_sealed() -> Self {
        let mut planted = Self::start().await;
        boot_sealed(&mut planted.shop.edge);
        planted.shop.edge.restart_offline().await;
        planted.serves_and_delivers_all().await;
        planted.until_shown_as_sealed(true).await;
        planted
    }

    async fn recovery_condition(&self) -> Value {
        let conditions = self.edge_node().await["status"]["conditions"].take();
        conditions.as_array().into_iter().flatten().find(|it| it["type"] == "RecoveryRequested").cloned().into()
    }

    fn copy_disk(&self, name: &str) -> DataDir {
        let copy = DataDir::create(&self.bench.world.cluster.path(name)).unwrap();
        files(&self.shop.edge.setup.data).iter().for_each(|(name, content)| copy.write(name, content).unwrap());
        copy
    }

    /// Asks as `holdfast-edge unseal` does.
    async fn recover(&self, disk: &DataDir) -> Result<[u8; 32], String> {
        let hub = format!("wss://{}", self.shop.edge.link.address).parse().unwrap();
        recovery::request(disk, &hub, "the TPM\nis gone").await.map_err(|error| error.to_string())
    }

    async fn until_shown_as_sealed(&self, is_sealed: bool) {
        until("the EdgeNode says so", async || self.edge_node().await["status"]["sealed"] == is_sealed).await;
        let said = if is_sealed { ", sealed\n" } else { ", not sealed\n" };
        assert!(self.shop.edge.status_text().await.contains(said));
    }
}

#[tokio::test]
async fn no_file_has_a_secret_from_before_or_after_the_sealing() {
    let mut planted = Planted::start().await;
    assert_eq!(planted.found_on_disk(), Vec::from_iter(&planted.values));
    planted.until_shown_as_sealed(false).await;

    boot_sealed(&mut planted.shop.edge);
    planted.shop.edge.restart_offline().await;
    assert_eq!(planted.found_on_disk(), [""; 0]);
    planted.serves_and_delivers_all().await;
    planted.until_shown_as_sealed(true).await;

    let (admin, edge_node) = (planted.bench.world.admin.clone(), format!("{EDGE_NODES}/a"));
    admin.patch(&edge_node, &json!({ "spec": { "key": { "replace": true } } })).await.ok();
    until("it has another key", async || admin.get(&edge_node).await.ok()["spec"]["key"]["replace"].is_null()).await;
    planted.shop.edge.restart().await;
    planted.shop.edge.online().await;
    planted.plant("second").await;
    assert_eq!(planted.found_on_disk(), [""; 0]);

    // Without its key, or with another, it neither starts nor changes a file.
    let edge = &mut planted.shop.edge;
    edge.process.kill();
    let before = files(&edge.setup.data);
    for (key, why) in [(&[][..], "holdfast-edge unseal"), (&[8; 32], "edge.key is damaged")] {
        fs::write(edge.setup.home.join("memory/data.key"), key).unwrap();
        assert!(run(edge.setup.command(edge.link.address)).await.stderr.contains(why));
        assert!(files(&edge.setup.data) == before);
    }
    boot_sealed(edge);
    edge.restart_offline().await;
    planted.serves_and_delivers_all().await;
}

#[tokio::test]
async fn a_full_disk_and_power_cuts_in_the_migration_lose_nothing() {
    let mut planted = Planted::start().await;
    let edge = &mut planted.shop.edge;
    boot_sealed(edge);
    let shim = Shim::install(&mut edge.setup).await;
    shim.set_no_growth(true);
    edge.restart_offline().await;
    assert_eq!(edge.status().await["store"]["sealed"], false);
    planted.shop.kubelet.get(SECRET).await.ok();

    edge.process.kill();
    shim.set_no_growth(false);
    shim.track_syncs();
    shim.take_as_synced(&edge.setup.data);
    let (done, mut operation, mut cuts) = (edge.setup.data.join("encrypted"), 0, 0);
    while !done.exists() {
        operation += 1 + operation / 8;
        shim.cut_power_at(operation);
        edge.process = edge.setup.spawn(edge.link.address);
        until("it is done, or the power is off", async || done.exists() || !edge.process.is_running()).await;
        edge.process.kill();
        shim.lose_unsynced(&edge.setup.data);
        cuts += 1;
    }
    assert!(cuts > 10, "{cuts}");
    boot_sealed(edge);
    edge.restart_offline().await;
    assert_eq!(planted.found_on_disk(), [""; 0]);
    planted.serves_and_delivers_all().await;
    planted.until_shown_as_sealed(true).await;
}

#[tokio::test]
async fn the_data_key_is_given_back_after_an_approval_of_that_request() {
    let mut planted = Planted::start_sealed().await;
    let kept = planted.new_recovery(&Value::Null).await;
    let encrypted = BASE64_STANDARD.decode(kept["encryptedDataKey"].as_str().unwrap()).unwrap();
    assert!(!encrypted.windows(32).any(|part| part == DATA_KEY));
    planted.set_recovery(&json!({ "encryptedDataKey": "redacted" })).await;
    until("the hub has mended it", async || planted.edge_node().await["spec"]["recovery"] == kept).await;

    planted.plant("second").await;
    planted.go_down().await;
    cloud::execute(&planted.bench.world.cluster, "ca rotate").await.success();
    cloud::execute(&planted.bench.world.cluster, "ca retire --force").await.success();
    let disk = planted.copy_disk("own");
    let request = planted.ask_in_vain(&disk).await;
    assert!(request["message"].as_str().unwrap().contains("is gone"));
    let hub = &planted.bench.world.cloud.admin;
    until("it is counted", async || hub.metric("holdfast_cloud_edge_recovery_requested", &[]).await == 1.0).await;
    assert_eq!(planted.ask_in_vain(&disk).await, request);

    approve_recovery(&planted.bench.world.cluster, "a", &request).await;
    // The first answer may be lost.
    assert_eq!([planted.recover(&disk).await, planted.recover(&disk).await], [Ok(DATA_KEY), Ok(DATA_KEY)]);
    boot_sealed(&mut planted.shop.edge);
    planted.shop.edge.restart_offline().await;
    planted.serves_and_delivers_all().await;
    planted.until_requested("False").await;

    let now = || format!("{:.0}", k8s_openapi::jiff::Timestamp::now());
    until("its time has passed", async || request["lastUpdateTime"] != now()).await;
    planted.go_down().await;
    planted.ask_in_vain(&disk).await;
    planted.ask_in_vain(&disk).await;

    // A spare without a TPM takes its place.
    let token = cloud::join_token(&planted.bench.world.cluster, "a", &[]).await;
    let _spare = planted.bench.world.connect(Setup::new("a", &token, planted.bench.world.cluster.path("spare"))).await;
    planted.until_requested("False").await;
    assert!(planted.recover(&disk).await.unwrap_err().contains("keeps no data key for this disk"));
}

#[tokio::test]
async fn a_copy_of_the_disk_shows_itself_and_loses_its_use_with_the_devices_key() {
    let mut planted = Planted::start_sealed().await;
    let (first, stolen) = (planted.new_recovery(&Value::Null).await, planted.copy_disk("stolen"));
    let (admin, cluster) = (&planted.bench.world.admin, &planted.bench.world.cluster);
    let setup = Setup { token: None, ..Setup::new("a", "", cluster.path("impostor")) };
    fs::create_dir(&setup.data).unwrap();
    for (from, to) in [("recovery.key", "edge.key"), ("ca.crt", "ca.crt")] {
        fs::copy(stolen.path(from), setup.data.join(to)).unwrap();
    }
    let impostor = setup.spawn(planted.shop.edge.link.address);
    until("its key does not connect", async || impostor.log().contains("no longer has this device's key")).await;

    approve_recovery(cluster, "a", &planted.ask_in_vain(&stolen).await).await;
    assert!(planted.recover(&stolen).await.unwrap_err().contains("a is connected"));
    admin.patch(&format!("{EDGE_NODES}/a"), &json!({ "spec": { "key": { "replace": true } } })).await.ok();
    planted.new_recovery(&first).await;
    planted.until_requested("False").await;
    planted.go_down().await;
    assert!(planted.recover(&stolen).await.unwrap_err().contains("keeps no data key for this disk"));

    // The device itself can still use a backup from before the replacement.
    planted.set_recovery(&first).await;
    let own = planted.copy_disk("own");
    approve_recovery(&planted.bench.world.cluster, "a", &planted.ask_in_vain(&own).await).await;
    assert_eq!(planted.recover(&own).await, Ok(DATA_KEY));
}

#[tokio::test]
async fn a_new_line_of_join_leaves_the_recovery_of_the_same_device() {
    let mut planted = Planted::start_sealed().await;
    let kept = planted.new_recovery(&Value::Null).await;
    planted.go_down().await;
    let token = cloud::join_token(&planted.bench.world.cluster, "a", &[]).await.parse().unwrap();
    let Enrolment { key, ca_hash: pinned, .. } = Enrolment::read(&planted.shop.edge.setup.data);
    let hub = format!("wss://{}", planted.shop.edge.link.address).parse().unwrap();
    PreflightClient { cloud: &hub, node_name: "a", token: &token, key: &key.unwrap(), pinned }.bind().await.unwrap();
    assert_eq!(planted.edge_node().await["spec"]["recovery"], kept);
}
