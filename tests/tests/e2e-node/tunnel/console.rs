//! Who may look into a pod on the device, online and offline.

use holdfast_tests::at_most;
use holdfast_tests::edge::{PERMITS, POD_STATUS};
use holdfast_tests::objects::rule;
use holdfast_tests::process::program;
use holdfast_tests::released::LAST;
use holdfast_tests::until;
use serde_json::json;

use super::kubelet::Kubelet;
use super::{Bench, PODS, upgrade};

fn exec(pod: &str) -> String {
    format!("{PODS}/{pod}/exec?command=sh&stdout=true")
}

#[tokio::test]
async fn offline_a_caller_may_do_what_it_was_last_allowed_and_root_may_always() {
    let bench = Bench::start().await;
    let (mut a, log) = (bench.node("a").await, format!("{PODS}/a/log"));
    bench.create_pod("second", "a").await;
    a.root.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
    let both = [rule("", "pods/exec", "create"), rule("", "pods/log", "get")];
    let mut of_a = both[0].clone();
    of_a["resourceNames"] = json!(["a"]);
    let api = a.edge.api.clone();
    let caller = async |name, rules| api.with_token(&bench.world.cluster.account(name, rules).await);
    let (technician, leaver) = (caller("technician", &both).await, caller("leaver", &both).await);
    let (narrow, reader) = (caller("narrow", std::slice::from_ref(&of_a)).await, caller("reader", &both[1..]).await);
    bench.world.cluster.grant("edge", &a.edge.account(), &both).await;

    for api in [&technician, &leaver, &narrow, &a.edge.api] {
        upgrade(api, &exec("a")).await.unwrap();
    }
    for api in [&reader, &a.edge.api] {
        assert_eq!(api.get(&log).await.expect(200), "a /containerLogs/default/a/main?");
    }
    for (api, pod) in [(&reader, "a"), (&narrow, "second")] {
        assert!(upgrade(api, &exec(pod)).await.unwrap_err().expect(403).contains("pods/exec"));
    }
    assert!(reader.get(&format!("{log}?container=none")).await.expect(400).contains("not valid for pod a"));
    assert_eq!(bench.world.cloud.admin.metric("holdfast_cloud_tunnel_requests_total", &[]).await, 0.0);
    assert!(!a.kubelet.take_requests().concat().contains("authorization"));

    // It does not try again before the link falls.
    bench.world.cluster.withdraw("leaver").await;
    a.edge.wait_until_gone(PERMITS, "leaver").await;
    a.edge.restart_offline().await;
    for (api, pod, is_allowed) in [
        (&a.root, "second", true),
        (&technician, "a", true),
        (&technician, "second", false),
        (&narrow, "a", true),
        (&narrow, "second", false),
        (&leaver, "a", false),
        (&reader, "a", false),
        (&a.edge.api, "a", false),
    ] {
        let outcome = upgrade(api, &exec(pod)).await.map(drop).map_err(|refusal| refusal.code);
        assert_eq!(outcome, if is_allowed { Ok(()) } else { Err(503) });
    }
    for (api, code) in [(&a.root, 200), (&reader, 200), (&a.edge.api, 200), (&technician, 503)] {
        api.get(&log).await.expect(code);
    }

    // Others who have taken all their places leave root's free.
    let mut open = Vec::new();
    for (api, all) in [(&technician, 64), (&a.root, 128)] {
        until("the limit is reached", async || match upgrade(api, &exec("a")).await {
            Ok(socket) => {
                open.push(socket);
                false
            }
            Err(refusal) => refusal.expect(429).contains("64 connections") && open.len() == all,
        })
        .await;
    }
    a.edge.reconnect().await;
    let passed = async || bench.world.cloud.admin.metric("holdfast_cloud_tunnel_requests_total", &["passed"]).await;
    reader.get(&log).await.expect(200);
    assert_eq!(passed().await, 1.0, "online, it went through the cloud");

    a.edge.setup.flags.push("--console=false".into());
    a.edge.restart().await;
    a.edge.online().await;
    reader.get(&log).await.expect(200);
    assert_eq!(passed().await, 2.0);
    a.edge.setup.flags.pop();

    a.edge.damage_ledger(PERMITS);
    std::fs::write(a.edge.setup.data.join("permits.json"), "\u{feff}{").unwrap();
    a.edge.restart_offline().await;
    reader.get(&log).await.expect(503);
    assert!(a.edge.process.log().contains("permits.json is ignored"));
}

#[tokio::test]
async fn the_last_releases_permits_and_local_status_move_into_ledgers() {
    let released = LAST.program("holdfast-edge");
    let bench = Bench::start().await;
    let (mut a, log) = (bench.node("a").await, format!("{PODS}/a/log"));
    let reader = a.edge.api.with_token(&bench.world.cluster.account("reader", &[rule("", "pods/log", "get")]).await);
    a.edge.setup.program = released;
    a.edge.restart().await;
    a.edge.online().await;
    reader.get(&log).await.expect(200);
    let status = json!({ "status": { "podIP": "10.244.9.9", "podIPs": [{ "ip": "10.244.9.9" }] } });
    a.root.patch(&format!("{PODS}/a/status"), &status).await.ok();
    let old_files = ["permits.json", "pod-status.json"].map(|name| a.edge.setup.data.join(name));
    until("it has written its files", async || old_files.iter().all(|file| file.exists())).await;

    a.edge.setup.program = program("holdfast-edge");
    for _ in 0..2 {
        a.edge.restart_offline().await;
        reader.get(&log).await.expect(200);
        until("the status is kept", async || a.edge.ledger(POD_STATUS).is_some_and(|it| it.contains("10.244.9.9")))
            .await;
        assert!(!old_files.iter().any(|file| file.exists()));
    }
}

/// Has admission refuse what fails `expression`, and waits until that counts for `example`.
async fn forbid(bench: &Bench, name: &str, resource: &str, expression: &str, example: &str) {
    let (admin, group) = (&bench.world.admin, "/apis/admissionregistration.k8s.io/v1");
    let rule = json!({ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CONNECT"], "resources": [resource] });
    let spec =
        json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": [{ "expression": expression }] });
    let policy = json!({ "metadata": { "name": name }, "spec": spec });
    admin.post(&format!("{group}/validatingadmissionpolicies"), &policy).await.ok();
    let binding =
        json!({ "metadata": { "name": name }, "spec": { "policyName": name, "validationActions": ["Deny"] } });
    admin.post(&format!("{group}/validatingadmissionpolicybindings"), &binding).await.ok();
    until("the policy counts", async || admin.get(example).await.text().contains(name)).await;
}

#[tokio::test]
async fn admission_holds_on_the_device_for_all_but_root_and_cutting_the_link_widens_nothing() {
    let mut bench = Bench::start().await;
    let mut a = bench.node("a").await;
    bench.create_pod("vault", "a").await;
    a.root.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
    let rules = [rule("", "pods/exec pods/attach pods/portforward", "create")];
    let technician = a.edge.api.with_token(&bench.world.cluster.account("technician", &rules).await);
    let run = |command: &str| format!("{PODS}/a/exec?command={command}&stdout=true");
    let allowed = [run("ls"), format!("{PODS}/a/attach?stdout=true"), format!("{PODS}/a/portforward")];
    let forbidden = [
        ("no-shell", "pods/exec", "object.command[0] != 'sh'", run("sh")),
        ("no-vault", "pods/exec", "request.name != 'vault'", run("ls").replace("/a/", "/vault/")),
        ("no-input", "pods/attach", "!has(object.stdin) || !object.stdin", format!("{}&stdin=true", allowed[1])),
        ("no-ports", "pods/portforward", "request.name != 'vault'", format!("{PODS}/vault/portforward")),
    ];
    for (name, resource, expression, path) in &forbidden {
        forbid(&bench, name, resource, expression, path).await;
        let refusal = upgrade(&technician, path).await.expect_err(name);
        assert!(refusal.expect(422).contains(name));
    }
    assert_eq!(a.kubelet.take_requests(), [""; 0]);
    for path in allowed.iter().chain([&run("date")]) {
        upgrade(&technician, path).await.unwrap();
    }
    assert_eq!(bench.world.cloud.admin.metric("holdfast_cloud_tunnel_requests_total", &[]).await, 0.0);

    // It does not try again before the link falls.
    forbid(&bench, "no-date", "pods/exec", "object.command[0] != 'date'", &run("date")).await;
    a.edge.wait_until_gone(PERMITS, "date").await;

    // An apiserver without its etcd still authorises, but is an outage all the same.
    bench.world.cluster.stop_etcd();
    at_most(20, upgrade(&technician, &allowed[0])).await.unwrap();
    upgrade(&technician, &run("sh")).await.unwrap_err().expect(422);
    a.edge.restart_offline().await;
    for path in &allowed {
        upgrade(&technician, path).await.unwrap();
    }
    for path in forbidden.iter().map(|it| &it.3).chain([&run("date")]) {
        upgrade(&technician, path).await.expect_err(path).expect(503);
        upgrade(&a.root, path).await.unwrap();
    }
}

#[tokio::test]
async fn only_the_kubelet_gets_what_is_meant_for_its_port() {
    let bench = Bench::start().await;
    let (mut a, log) = (bench.node("a").await, format!("{PODS}/a/log"));
    a.root.get(&log).await.expect(200);
    let address = a.kubelet.address;
    a.kubelet.stop().await;

    // It has all that a process of the device has, which is not the kubelet's key.
    let other = Kubelet::start("other", address).await;
    other.configure(a.edge.api.clone());
    for _ in 0..2 {
        assert!(a.root.get(&log).await.expect(503).contains("not the kubelet"));
        assert!(bench.admin().get("/nodes/a/metrics").await.expect(502).contains("not the kubelet"));
        upgrade(&a.root, &exec("a")).await.unwrap_err().expect(503);
        a.edge.restart().await;
        a.edge.online().await;
    }
    assert_eq!(other.take_requests(), [""; 0]);
    other.stop().await;

    a.edge.cut().await;
    let with_new_key = Kubelet::start("a", address).await;
    with_new_key.configure(a.root.clone());
    a.root.get(&log).await.expect(200);
}

#[tokio::test]
async fn a_revocation_leaves_nothing_of_the_cluster_in_the_data_directory() {
    let bench = Bench::start().await;
    let token = bench.world.cluster.account("technician", &[rule("", "pods/exec", "create")]).await;
    for (name, is_interrupted) in [("shop-one", false), ("shop-two", true)] {
        let mut node = bench.node(name).await;
        let (data, pod) = (node.edge.setup.data.clone(), format!("{PODS}/{name}"));
        let technician = node.edge.api.with_token(&token);
        let report = async |address: &str| {
            let status = json!({ "status": { "podIP": address, "podIPs": [{ "ip": address }] } });
            node.root.patch(&format!("{pod}/status"), &status).await
        };
        upgrade(&technician, &exec(name)).await.unwrap();
        let uid = report("10.244.9.9").await.ok()["metadata"]["uid"].as_str().unwrap().to_owned();
        node.edge.api.get("/openapi/v3").await.expect(200);
        // As a power cut during a write leaves it.
        std::fs::copy(data.join(format!("{PERMITS}-wal")), data.join(".tmpAbC123")).unwrap();
        let telling = || {
            let tells = |text: &str| ["technician", &uid, "10.244.9.", "/openapi"].iter().any(|it| text.contains(it));
            let files = std::fs::read_dir(&data).unwrap().flatten();
            let files =
                files.filter(|it| tells(&String::from_utf8_lossy(&std::fs::read(it.path()).unwrap_or_default())));
            files.map(|it| it.file_name().into_string().unwrap()).collect::<Vec<_>>()
        };
        until("the pod's status is kept", async || telling().contains(&format!("{POD_STATUS}-wal"))).await;

        if is_interrupted {
            // It has noted the revocation and no more. `join` leaves it no token to start with.
            node.edge.process.kill();
            std::fs::remove_file(data.join("ca.crt")).unwrap();
            node.edge.setup.token = None;
            let output = holdfast_tests::process::run(node.edge.setup.command(node.edge.link.address)).await;
            assert!(output.stderr.contains("has not joined"), "{output:?}");
        } else {
            bench.world.admin.delete(&format!("/apis/holdfast.io/v1alpha1/edgenodes/{name}")).await.ok();
            until("it has erased", async || node.edge.process.log().contains("was revoked")).await;
            // The kubelet goes on.
            report("10.244.9.10").await.expect(503);
        }
        assert_eq!(telling(), [""; 0]);
    }
}
