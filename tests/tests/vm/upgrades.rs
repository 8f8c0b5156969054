//! Releases from the cloud, good and bad, while the shop sells.

use std::time::{Duration, Instant};

use holdfast_tests::objects::rule;
use holdfast_tests::process::optimized_agent;
use holdfast_tests::tools::tool;
use holdfast_tests::upgrades::{KEYS, Publisher, edge_node, until_state, upgrade_to};
use holdfast_tests::within;

use crate::shop::{PACKAGE, Shop, report};
use crate::{joining, sealing};

const OF_PACKAGE: &str = env!("CARGO_PKG_VERSION");
const GOOD: &str = "1.0.0";
const AFTER_CUTS: &str = "1.1.0";
/// Counts the subscriptions.
const STORED: &str = "holdfast-edge status -o json | grep -c '\"scope\"'";

pub async fn join(shop: &mut Shop) -> Publisher {
    let publisher = Publisher::start(&shop.site.cluster).await;
    publisher.publish(OF_PACKAGE, &optimized_agent()).await;
    shop.install(PACKAGE).await;
    let line = format!("{} --release-key {}", shop.join_line().await, publisher.public_key);
    // The copy is for releases that run the real agent in a wrong way.
    shop.run("echo HOLDFAST_TRIAL_TIME=125s >>/etc/default/holdfast-edge; cp /usr/bin/holdfast-edge /srv/agent").await;
    shop.site.install_kube_proxy_of_chart().await;
    shop.run(&line).await;
    shop.deploy_pods().await;
    shop.sells().await;
    shop.would_survive().await;
    shop.run("sync").await;
    publisher
}

/// The changelog's step by hand, which also seals what that release has stored.
pub async fn come_from_the_last_release(shop: &mut Shop) -> Publisher {
    let publisher = Publisher::start(&shop.site.cluster).await;
    publisher.publish(OF_PACKAGE, &optimized_agent()).await;
    joining::is_upgraded_by_the_package(shop).await;
    let line = format!("{} --release-key {}", shop.join_line().await, publisher.public_key);
    shop.run(&format!("echo HOLDFAST_TRIAL_TIME=125s >>/etc/default/holdfast-edge; {line}")).await;
    shop.until_status(", sealed").await;
    shop.would_survive().await;
    shop.run("! journalctl -u holdfast-edge | grep damaged && sync").await;
    publisher
}

async fn is_connected_with(shop: &Shop, version: &str) {
    within(Duration::from_secs(300), &format!("{version} is connected"), async || {
        let status = &shop.site.admin.get(&edge_node("shop")).await.ok()["status"];
        status["link"] == "Up" && status["agentVersion"] == version
    })
    .await;
}

async fn try_release(shop: &mut Shop, version: &str, outcome: (&str, &str), runs: &str) {
    assert_eq!(sales_lost_to(shop, version, outcome, runs).await, 0, "sales were lost to {version}");
}

/// Has the shop come to a state with a release, and checks that it then `runs` that version.
async fn sales_lost_to(shop: &mut Shop, version: &str, (state, part): (&str, &str), runs: &str) -> u32 {
    let start = Instant::now();
    shop.sells().await;
    upgrade_to(&shop.site.cluster, &format!("{version} --no-wait")).await;
    until_state(&shop.site.admin, "shop", version, state, part).await;
    is_connected_with(shop, runs).await;
    report(&format!("{version} is {state} ({part})"), start.elapsed());
    shop.run("cat /run/shop/lost 2>/dev/null | wc -l").await.trim().parse().unwrap()
}

/// As a pod does, with its token.
async fn ask_for_hold(shop: &mut Shop, token: &str, method: &str, query: &str) {
    let path = "/apis/holdfast.io/v1alpha1/namespaces/default/holds/sale";
    let head = format!(r"{method} {path}{query} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n\r\n");
    let script = format!(r#"bash -c 'exec 3<>/dev/tcp/127.0.0.1/10550; printf "{head}" >&3; head -1 <&3'"#);
    assert!(shop.run(&script).await.contains(" 200 "));
}

pub async fn a_good_release_is_kept(shop: &mut Shop, publisher: &Publisher) {
    publisher.publish(GOOD, &publisher.variant_of(&optimized_agent(), GOOD)).await;
    let pods = "ctr -n k8s.io tasks list | grep RUNNING | sort";
    let before = shop.run(pods).await;
    shop.fill_disk(100).await;
    try_release(shop, GOOD, ("Waiting", "the disk cannot take it"), OF_PACKAGE).await;
    let till = shop.site.cluster.account("till", &[rule("holdfast.io", "holds", "update delete")]).await;
    ask_for_hold(shop, &till, "PUT", "?for=1h").await;
    shop.run("rm /filler").await;
    try_release(shop, GOOD, ("Waiting", "default/sale holds this device"), OF_PACKAGE).await;
    ask_for_hold(shop, &till, "DELETE", "").await;
    try_release(shop, GOOD, ("Upgraded", ""), GOOD).await;
    assert_eq!(shop.run(pods).await, before);
}

pub async fn bad_releases_are_refused_or_rolled_back(shop: &mut Shop, publisher: &Publisher) {
    publisher.sign(KEYS[1], "", "1.0.1", &[&publisher.script("forged", "").await]).await;
    try_release(shop, "1.0.1", ("Refused", "not signed with the key"), GOOD).await;
    publisher.publish("1.0.2", &publisher.for_arm().await).await;
    try_release(shop, "1.0.2", ("Refused", "not built for amd64"), GOOD).await;

    let stored: usize = shop.run(STORED).await.trim().parse().unwrap();
    let migrates = "[ $1 = run ] && /srv/trial_migration /var/lib/holdfast/edge.db && exit 7; exit 1";
    shop.run("install trial_migration /srv").await;
    for (version, script, why) in [
        ("1.0.3", "exit 3", "status 3"),
        ("1.0.4", migrates, "status 7"),
        ("1.0.5", "trap '' TERM; exec sleep 100000", "does not answer"),
        ("1.0.6", "HOLDFAST_CLOUD=wss://127.0.0.1:1 exec /srv/agent $1", "cannot connect"),
    ] {
        publisher.publish(version, &publisher.script("bad", script).await).await;
        let syncs = "journalctl -u holdfast-edge | grep -c -e 'following a new scope' -e 'store is damaged'";
        let before = shop.run(syncs).await;
        try_release(shop, version, ("RolledBack", why), GOOD).await;
        assert!(shop.run(STORED).await.trim().parse::<usize>().unwrap() >= stored);
        assert_eq!(shop.run(syncs).await, before, "the store has lost something to {version}");
    }
}

pub async fn the_disk_fills_during_a_trial(shop: &mut Shop, publisher: &Publisher) {
    let migrates = "/srv/trial_migration /var/lib/holdfast/edge.db; : >/var/lib/holdfast/migrated";
    let script =
        format!("[ $1 = run ] || exit 1; {migrates}; until [ -e /filler ]; do sleep 1; done; sleep 10; exit 8");
    publisher.publish("1.0.7", &publisher.script("bad", &script).await).await;
    let stored: usize = shop.run(STORED).await.trim().parse().unwrap();
    upgrade_to(&shop.site.cluster, "1.0.7 --no-wait").await;
    shop.vm.until("it has migrated the store", "test -e /var/lib/holdfast/migrated").await;
    shop.fill_disk(100).await;
    until_state(&shop.site.admin, "shop", "1.0.7", "Postponed", "the disk has filled up").await;
    is_connected_with(shop, GOOD).await;
    assert!(shop.run(STORED).await.trim().parse::<usize>().unwrap() >= stored);
    shop.run("test ! -e /run/shop/lost").await;
    shop.sells().await;
}

pub async fn the_power_fails_at_each_step(shop: &mut Shop, publisher: &Publisher) {
    publisher.publish(AFTER_CUTS, &publisher.variant_of(&optimized_agent(), AFTER_CUTS)).await;
    upgrade_to(&shop.site.cluster, &format!("{AFTER_CUTS} --no-wait")).await;
    let slot = format!("/var/lib/holdfast-releases/{AFTER_CUTS}-*");
    for (step, sign, runs) in [
        ("the download", "/var/lib/holdfast/upgrade".into(), OF_PACKAGE),
        ("the filling of the slot", format!("{slot}/holdfast-edge*"), OF_PACKAGE),
        ("the copy of the data", "/var/lib/holdfast/before-trial".into(), OF_PACKAGE),
        ("the trial", "/var/lib/holdfast/before-trial/slot".into(), OF_PACKAGE),
        ("the switch", format!("{slot} -ef /var/lib/holdfast-releases/current"), AFTER_CUTS),
    ] {
        let test = if sign.contains(" -ef ") { sign } else { format!("-e {sign}") };
        // It stops all of Holdfast's processes at once, and the cut follows.
        let freeze = "for unit in upgrader edge; do echo 1 >/sys/fs/cgroup/system.slice/holdfast-$unit.service/cgroup.freeze; done";
        let leftovers = "while [ -e /var/lib/holdfast/upgrade.json ]; do sleep 1; done";
        shop.vm
            .run(&format!(
                "{leftovers}; holdfast-edge release; until [ {test} ]; do sleep 0.05; done 2>/dev/null; {freeze}"
            ))
            .await;
        // The hold keeps the next try from beginning before the test looks.
        shop.run("echo '{\"since\":'$(date +%s)',\"until\":9999999999}' >/var/lib/holdfast/hold.json; sync /var/lib/holdfast/hold.json").await;
        shop.boot(sealing::usual_boot()).await;
        shop.until_status("Link:   up").await;
        shop.run(&format!("holdfast-edge status -o json | grep -F '\"version\": \"{runs}\"'")).await;
        report(&format!("After a power cut in {step}, {runs} sells"), shop.last_opening);
    }
    shop.run("holdfast-edge release").await;
    until_state(&shop.site.admin, "shop", AFTER_CUTS, "Upgraded", "").await;
}

pub async fn a_release_brings_a_kubelet(shop: &mut Shop, publisher: &Publisher) {
    let (agent, minor) =
        (publisher.variant_of(&optimized_agent(), AFTER_CUTS), shop.site.cluster.minor_version().await);
    let (real, broken) = (tool("kubelet").await, publisher.script("kubelet", "exit 5").await);
    let kubelet = "readlink /proc/$(systemctl show --value --property=MainPID kubelet)/exe";
    for (version, program, minor, outcome, runs, from) in [
        ("1.2.0", &broken, minor + 1, ("Refused", "does not allow its kubelet"), AFTER_CUTS, "/usr/bin/"),
        ("1.2.1", &broken, minor, ("RolledBack", "kubelet.service"), AFTER_CUTS, "/usr/bin/"),
        ("1.2.2", &real, minor, ("Upgraded", ""), "1.2.2", "/var/lib/holdfast-releases/1.2.2-"),
    ] {
        publisher.sign(KEYS[0], &format!("KUBELET_VERSION=1.{minor}.0"), version, &[&agent, program]).await;
        shop.would_survive().await;
        let before = shop.link.bytes();
        // A kubelet that starts takes each pod with a readiness probe for not ready.
        let lost = sales_lost_to(shop, version, outcome, runs).await;
        shop.vm.until("its kubelet runs", &format!("{kubelet} | grep ^{from}")).await;
        holdfast_tests::show(&format!("{lost} sales lost, and {} bytes on the link", shop.link.bytes() - before));
    }
}
