//! A device with a TPM, whose raw disk is searched for what it should keep to itself.

use std::time::Instant;

use base64::prelude::*;
use holdfast_tests::cloud::approve_recovery;
use holdfast_tests::node::image;
use holdfast_tests::node::vm::{Boot, Cable, PATIENCE, Tpm};
use holdfast_tests::objects::random_hex;
use holdfast_tests::upgrades::edge_node;
use holdfast_tests::within;
use serde_json::json;

use crate::shop::{PACKAGE, Shop, report};

/// swtpm locks after three wrong guesses, and counts a power cut as one unless the objects have `noDA`.
const POWER_CUTS: usize = 4;
const KEYS: &str = "cd /var/lib/holdfast; for file in edge.key local-ca.key kubelet.pem; do grep -a -m1 -A2 'BEGIN PRIVATE' $file | sed -n 3p; done";

const OWNER: u32 = 0x4000_0001;
const LOCKOUT: u32 = 0x4000_000a;
const ENDORSEMENT: u32 = 0x4000_000b;
const PERSISTENT_KEY: u32 = 0x8101_4846;
const CLEAR: u32 = 0x126;
const HIERARCHY_CHANGE_AUTH: u32 = 0x129;
const HMAC: u32 = 0x155;

pub fn usual_boot() -> Boot {
    Boot { tpm: Tpm::Own, ..Boot::default() }
}

/// Gives whether the TPM carries a command out, with an empty password.
async fn tpm_does(shop: &mut Shop, command: u32, handle: u32, parameters: &[u8]) -> bool {
    let session = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
    let body = [&command.to_be_bytes()[..], &handle.to_be_bytes(), &session, parameters].concat();
    let request = BASE64_STANDARD.encode([&[0x80, 2, 0, 0, 0, 6 + body.len() as u8], &body[..]].concat());
    let script = format!("exec 3<>/dev/tpmrm0; echo {request} | base64 -d >&3; dd bs=4k count=1 <&3 | base64 -w0");
    BASE64_STANDARD.decode(shop.run(&script).await.trim()).unwrap()[6..10] == [0; 4]
}

async fn give_the_tpm_passwords(shop: &mut Shop) {
    for hierarchy in [OWNER, ENDORSEMENT] {
        assert!(tpm_does(shop, HIERARCHY_CHANGE_AUTH, hierarchy, b"\0\x02pw").await);
    }
}

async fn tpm_has_our_key(shop: &mut Shop) -> bool {
    tpm_does(shop, HMAC, PERSISTENT_KEY, &[0, 1, 0, 0, 0x0b]).await
}

/// Runs a pod with a new Secret. Gives the Secret's value in both forms, and the signature of the pod's token.
async fn plant(shop: &mut Shop, name: &str) -> Vec<String> {
    let (admin, value) = (&shop.site.admin, random_hex(&mut fastrand::Rng::new(), 24));
    let secret = json!({ "metadata": { "name": name }, "stringData": { "value": value } });
    admin.post("/api/v1/namespaces/default/secrets", &secret).await.ok();
    let script =
        format!("while :; do cat /secret/value >/out/{name}; cat /secret/token >/out/{name}.token; sleep 5; done");
    let mounts = json!([{ "name": "out", "mountPath": "/out" }, { "name": "secret", "mountPath": "/secret" }]);
    let sources = json!([{ "secret": { "name": name } }, { "serviceAccountToken": { "path": "token" } }]);
    let pod = json!({
        "containers": [{ "name": "main", "image": image::NAME, "command": ["sh", "-c", script], "volumeMounts": mounts }],
        "volumes": [{ "name": "out", "hostPath": { "path": "/run/shop", "type": "DirectoryOrCreate" } }, { "name": "secret", "projected": { "sources": sources } }],
    });
    shop.deploy(name, pod).await;
    shop.vm.until("the pod has them", &format!("cd /run/shop; grep -q {value} {name} && test -s {name}.token")).await;
    let signature = shop.run(&format!("cut -d. -f3 /run/shop/{name}.token | cut -c-60")).await.trim().into();
    shop.would_survive().await;
    shop.run("sync").await;
    vec![BASE64_STANDARD.encode(&value), signature, value]
}

/// Gives a line of each key that is in the clear, in a file or in memory.
async fn keys(shop: &mut Shop) -> Vec<String> {
    shop.run(KEYS).await.split_whitespace().map(String::from).collect()
}

async fn until_shown_as_sealed(shop: &mut Shop, is_sealed: bool) {
    shop.until_status(if is_sealed { ", sealed" } else { ", not sealed" }).await;
    let shown = async || shop.site.admin.get(&edge_node("shop")).await.ok()["status"]["sealed"].take();
    within(PATIENCE, "the EdgeNode says so", async || shown().await == is_sealed).await;
}

pub async fn a_device_from_before_is_migrated(shop: &mut Shop) -> Vec<String> {
    shop.install(PACKAGE).await;
    let line = shop.join_line().await;
    shop.site.install_kube_proxy_of_chart().await;
    shop.run(&format!("{line} --no-seal")).await;
    shop.deploy_pods().await;
    shop.sells().await;
    let mut planted = [keys(shop).await, plant(shop, "before").await].concat();
    assert_eq!(shop.vm.search_disk(&planted), Vec::from_iter(&planted[..5]));
    until_shown_as_sealed(shop, false).await;

    give_the_tpm_passwords(shop).await;
    assert!(shop.run(&line).await.contains("Warning: the data is not sealed with the TPM"));
    assert!(tpm_does(shop, CLEAR, LOCKOUT, b"").await);
    assert!(shop.run(&format!("{line} --dry-run")).await.contains("Would have the TPM seal"));
    assert!(shop.run(&line).await.contains("Had the TPM seal"));
    until_shown_as_sealed(shop, true).await;
    assert!(shop.run(&line).await.contains("Nothing had to change"));
    planted.extend(plant(shop, "after").await);
    assert_eq!(shop.vm.search_disk(&planted), [""; 0]);
    planted
}

pub async fn it_boots_offline_whatever_has_changed(shop: &mut Shop, planted: &mut Vec<String>) {
    let measurements = "cat /sys/class/tpm/tpm0/pcr-sha256/[0-9]";
    let before = shop.run(measurements).await;
    shop.go_offline();
    let updated = Boot { cable: Cable::Out, has_new_firmware: true, kernel_options: "updated=1", ..usual_boot() };
    // It is cleared after all other cuts, since that would end a lockout.
    give_the_tpm_passwords(shop).await;
    for _ in 0..POWER_CUTS {
        shop.vm.power_on(updated).await;
        shop.until_status(", sealed").await;
    }
    assert!(tpm_does(shop, CLEAR, LOCKOUT, b"").await && !tpm_has_our_key(shop).await);
    shop.vm.power_on(updated).await;
    shop.until_status(", sealed").await;
    give_the_tpm_passwords(shop).await;
    shop.boot(updated).await;
    report("A sealed device sells after a boot offline", shop.last_opening);
    assert_ne!(shop.run(measurements).await, before);
    shop.vm.until("a pod has its Secret", &format!("grep -q {} /run/shop/before", planted[5])).await;
    planted.extend(keys(shop).await);
    shop.go_online().await;
    // As the watchdog ends an agent that hangs.
    shop.run("echo /var/lib/holdfast/core >/proc/sys/kernel/core_pattern; systemctl kill -s ABRT holdfast-edge").await;
    shop.vm.until("it is back", "journalctl -b -u holdfast-edge | grep -q status=6/ABRT && holdfast-edge status").await;
    shop.run("! ls /var/lib/holdfast/core*").await;
    shop.run("sync").await;
    assert_eq!(shop.vm.search_disk(planted), [""; 0]);
}

/// Boots with a TPM that does not give the key, and has it back from the cloud.
async fn recover(shop: &mut Shop, tpm: Tpm, cause: &str) {
    shop.vm.power_on(Boot { tpm, ..Boot::default() }).await;
    shop.until_condition("RecoveryRequested", "True", cause).await;
    assert_eq!(shop.vm.run("holdfast-edge status").await.code, Some(2));
    shop.run("! test -e /run/holdfast/data.key").await;
    let start = Instant::now();
    let conditions = shop.site.admin.get(&edge_node("shop")).await.ok()["status"]["conditions"].take();
    let request = conditions.as_array().unwrap().iter().find(|it| it["type"] == "RecoveryRequested").unwrap();
    approve_recovery(&shop.site.cluster, "shop", request).await;
    shop.sells().await;
    report("A device sells after the approval", start.elapsed());
    shop.until_condition("RecoveryRequested", "False", "").await;
}

async fn boots_offline(shop: &mut Shop, tpm: Tpm, status: &str) {
    shop.go_offline();
    shop.vm.power_on(Boot { tpm, ..Boot::default() }).await;
    shop.until_status(status).await;
    shop.reconnect();
}

pub async fn without_its_tpm_it_needs_only_an_approval(shop: &mut Shop, planted: &[String]) {
    recover(shop, Tpm::Another, "not the TPM that has sealed").await;
    shop.vm.until("a pod has its Secret", &format!("grep -q {} /run/shop/before", planted[5])).await;
    // As after a release that has spoiled the file, and was rolled back.
    shop.run("cd /var/lib/holdfast && : >data.key.tpm && sync && systemctl restart holdfast-edge").await;
    boots_offline(shop, Tpm::Another, ", sealed").await;

    recover(shop, Tpm::None, "cannot open /dev/tpmrm0").await;
    until_shown_as_sealed(shop, false).await;
    let clear = BASE64_STANDARD.decode(shop.run("base64 -w0 /var/lib/holdfast/data.key.clear").await.trim()).unwrap();
    assert!(shop.vm.has_on_disk(&clear));
    boots_offline(shop, Tpm::None, ", not sealed").await;
    boots_offline(shop, Tpm::Another, ", sealed").await;
    assert!(!shop.vm.has_on_disk(&clear));
    assert_eq!(shop.vm.search_disk(planted), [""; 0]);
}

pub async fn it_can_join_anew(shop: &mut Shop, planted: &mut Vec<String>) {
    assert!(tpm_has_our_key(shop).await);
    shop.run("holdfast-edge reset").await;
    assert!(!tpm_has_our_key(shop).await);
    shop.site.admin.delete(&edge_node("shop")).await.ok();
    let line = shop.join_line().await;
    assert!(shop.run(&line).await.contains("Had the TPM seal"));
    until_shown_as_sealed(shop, true).await;
    let [volatile] = keys(shop).await.try_into().expect("only the kubelet's key is in the clear");
    planted.push(volatile);
    planted.extend(plant(shop, "anew").await);
    assert_eq!(shop.vm.search_disk(planted), [""; 0]);
}
