//! Upgrades from the cloud, on a device with systemd that is no node. It needs root: `cargo test --test upgrade`.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use holdfast_tests::kiosk::{Kiosk, NAME, PACKAGE};
use holdfast_tests::node::{in_private_network, machine};
use holdfast_tests::process::program;
use holdfast_tests::relay::Mode;
use holdfast_tests::until;
use holdfast_tests::upgrades::{KEYS, edge_node, upgrade_to};
use serde_json::json;

async fn waits_for_a_hold_and_the_window_and_is_upgraded(kiosk: &Kiosk) {
    kiosk.publisher.publish(PACKAGE, &kiosk.agent).await;
    kiosk.want("1.0.0", "Refused", "404").await;
    kiosk.publisher.publish("1.0.1", &kiosk.publisher.variant_of(&kiosk.agent, "1.0.1")).await;
    let hour = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600 + 12) % 24;
    let window = json!({ "start": format!("{hour:02}:00"), "end": format!("{hour:02}:30"), "timeZone": "UTC" });
    kiosk.site.admin.patch(&edge_node(NAME), &json!({ "spec": { "updateWindow": window } })).await.ok();
    kiosk.run("holdfast-edge hold").await;
    let before = kiosk.link.bytes();
    kiosk.want("1.0.1", "Waiting", "root holds this device").await;
    assert!(kiosk.link.bytes() - before < 100_000, "it has not crossed as a patch");
    kiosk.run("holdfast-edge release").await;
    kiosk.until("1.0.1", "Waiting", "the update window").await;
    kiosk.site.admin.patch(&edge_node(NAME), &json!({ "spec": { "updateWindow": null } })).await.ok();
    kiosk.until("1.0.1", "Upgraded", "").await;
    assert!(upgrade_to(&kiosk.site.cluster, "1.0.1").await.success().ends_with("1 Upgraded\n"));
    kiosk.run("dpkg --install *.deb").await;
    kiosk.runs("1.0.1").await;
    kiosk.run("cd /var/lib/holdfast && ! ls -d upgrade && ! ls -d before-trial").await;
}

/// As a hub or an agent that has been taken over would try.
async fn takes_only_what_is_signed(kiosk: &Kiosk) {
    kiosk.want(PACKAGE, "Refused", "not signed for going back").await;
    let program = kiosk.publisher.script("mark", "touch /var/lib/holdfast/has-run").await;
    kiosk.publisher.sign(KEYS[1], "", "1.0.2", &[&program]).await;
    kiosk.want("1.0.2", "Refused", "not signed with the key").await;

    let request = json!({ "version": "1.0.2", "attempt": 7, "signed": { "statement": "e30=", "signature": "" } });
    kiosk.run(&format!("cd /var/lib/holdfast; echo '{request}' >draft; mv draft upgrade.json")).await;
    let is_refused = "grep -q Refused /var/lib/holdfast-releases/outcome.json && ! ls /var/lib/holdfast/upgrade.json";
    until("the upgrader refuses", async || kiosk.machine.run(is_refused).await.code == Some(0)).await;
    kiosk.run("! ls /var/lib/holdfast/has-run").await;
}

async fn rolls_back(kiosk: &Kiosk) {
    kiosk.publisher.publish("1.0.3", &kiosk.publisher.script("crash", "echo it is broken >&2; exit 3").await).await;
    kiosk.want("1.0.3", "RolledBack", "status 3").await;
    kiosk.runs("1.0.1").await;

    // It spoils the key, and is well in all else until systemd misses its word.
    let deaf = "(sleep 5; : >/var/lib/holdfast/edge.key) & unset NOTIFY_SOCKET; exec /srv/slot/agent $1";
    let slot = json!({ "version": "1.0.4", "package": PACKAGE });
    kiosk.run(&format!("install -D /usr/bin/holdfast-edge /srv/slot/agent; echo '{slot}' >/srv/slot/slot.json")).await;
    kiosk.publisher.publish("1.0.4", &kiosk.publisher.script("deaf", deaf).await).await;
    kiosk.want("1.0.4", "RolledBack", "timeout").await;
    kiosk.runs("1.0.1").await;
}

async fn resumes_a_download_after_cuts_and_a_kill(kiosk: &Kiosk) {
    const SIZE: u64 = 4_000_000;
    let (program, mut random) = (kiosk.publisher.script("large", "exit 3").await, fastrand::Rng::with_seed(1));
    let padding = std::iter::repeat_with(|| random.u8(..)).take(SIZE as usize).collect();
    std::fs::write(&program, [std::fs::read(&program).unwrap(), padding].concat()).unwrap();
    kiosk.publisher.publish("1.0.5", &program).await;
    let (bytes, connections) = (kiosk.link.bytes(), kiosk.link.connections());
    kiosk.link.set(Mode::Slow { bits_per_second: 1_000_000, round_trip: Duration::from_millis(20) });
    kiosk.run("holdfast-edge hold").await;
    upgrade_to(&kiosk.site.cluster, "1.0.5 --no-wait").await;
    until("a half has crossed", async || kiosk.link.bytes() - bytes > SIZE / 2).await;
    kiosk.run("systemctl kill --signal=KILL holdfast-edge.service").await;
    kiosk.link.set(Mode::Flapping(SIZE / 8));
    kiosk.until("1.0.5", "Waiting", "root holds this device").await;
    kiosk.link.set(Mode::Up);
    let (bytes, connections) = (kiosk.link.bytes() - bytes, kiosk.link.connections() - connections);
    holdfast_tests::show(&format!("A release of {SIZE} bytes crosses in {bytes}, on {connections} connections"));
    assert!(connections >= 3 && bytes < SIZE * 5 / 4);
    kiosk.run("holdfast-edge release").await;
    kiosk.until("1.0.5", "RolledBack", "status 3").await;
    kiosk.runs("1.0.1").await;
}

async fn tries_again_after_an_outage_and_a_kill(kiosk: &Kiosk) {
    kiosk.publisher.sign(KEYS[0], "REPLACES_UP_TO=1.0.1", "1.0.0", &[&kiosk.agent]).await;
    upgrade_to(&kiosk.site.cluster, "1.0.0 --no-wait").await;
    let until_trial = "until [ -e /run/holdfast-trial ]; do sleep 0.05; done";
    let until_outcome = |part| format!("until grep -q '{part}' /run/holdfast-upgrade.json; do sleep 0.2; done");
    kiosk.run(until_trial).await;
    kiosk.link.set(Mode::Cut);
    kiosk.run(&until_outcome("link was down")).await;
    kiosk.link.set(Mode::Up);
    kiosk.until("1.0.0", "Postponed", "link was down").await;
    kiosk.run(&format!("{until_trial}; systemctl kill --signal=KILL holdfast-upgrader.service")).await;
    kiosk.run(&until_outcome("cut short")).await;
    kiosk.runs("1.0.1").await;
    kiosk.until("1.0.0", "Upgraded", "").await;
    assert_eq!(kiosk.run("ls -d /var/lib/holdfast-releases/1* | wc -l").await, "1\n");
}

#[test]
fn a_device_takes_signed_releases_and_keeps_only_those_that_work() {
    machine::debian();
    in_private_network(async |network| {
        let kiosk = Kiosk::start(network, program("holdfast-edge")).await;
        let work = async {
            kiosk.join().await;
            waits_for_a_hold_and_the_window_and_is_upgraded(&kiosk).await;
            takes_only_what_is_signed(&kiosk).await;
            rolls_back(&kiosk).await;
            resumes_a_download_after_cuts_and_a_kill(&kiosk).await;
            tries_again_after_an_outage_and_a_kill(&kiosk).await;
            kiosk.run("holdfast-edge reset && ! ls /var/lib/holdfast-releases && ! ls /etc/holdfast/release.pub").await;
        };
        if let Err(panic) = AssertUnwindSafe(work).catch_unwind().await {
            eprintln!("{}", kiosk.run("journalctl -n 60 -u holdfast-edge -u holdfast-upgrader").await);
            std::panic::resume_unwind(panic);
        }
    });
}
