//! What the cloud sees of each shop: its pods, its outbox and its bytes.

use holdfast_tests::api::{Answer, Api};
use holdfast_tests::objects::{CONFIGMAPS, random_hex, rule};
use holdfast_tests::office::message;
use holdfast_tests::process::{Process, free_address};
use holdfast_tests::tools::tool;
use holdfast_tests::{World, blocks_in, repository, until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Bench, EDGE_NODES};

async fn status_of(world: &World, name: &str) -> Value {
    world.admin.get(&format!("{EDGE_NODES}/{name}")).await.ok()["status"].take()
}

async fn until_shown(world: &World, name: &str, pointer: &str, value: Value) {
    let is_shown = async || status_of(world, name).await.pointer(pointer) == Some(&value);
    until(&format!("{pointer} of {name} is {value}"), is_shown).await;
}

fn container(state: Value, ready: bool) -> Value {
    let status =
        json!({ "name": "main", "image": "a", "imageID": "", "ready": ready, "restartCount": 0, "state": state });
    json!({ "status": { "containerStatuses": [status] } })
}

/// Starts a Prometheus that scrapes the hub and has the chart's alerts.
async fn prometheus(world: &World) -> (Process, Api) {
    let (cluster, address) = (&world.cluster, free_address());
    let target = world.cloud.admin.base.trim_start_matches("http://");
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [repository().join("deploy/helm/holdfast/alerts.yaml")],
        "scrape_configs": [{ "job_name": "hub", "static_configs": [{ "targets": [target] }] }],
    });
    std::fs::write(cluster.path("prometheus.yaml"), config.to_string()).unwrap();
    let mut command = cluster.command(tool("prometheus").await);
    command.args(["--config.file=prometheus.yaml", &format!("--web.listen-address={address}")]);
    (Process::spawn(&mut command, cluster.path("prometheus.log")), Api::new(format!("http://{address}")))
}

async fn query(prometheus: &Api, expression: &str) -> Vec<Value> {
    let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", expression).finish();
    let answer = prometheus.get(&format!("/api/v1/query?{query}")).await;
    assert_ne!(answer.code, 400, "{}", answer.text());
    if answer.code == 200 { answer.json()["data"]["result"].as_array().unwrap().clone() } else { Vec::new() }
}

#[tokio::test]
async fn the_shops_in_trouble_show_in_kubectl_in_the_alerts_and_on_the_dashboard() {
    let bench = Bench::start(&[]).await;
    let (world, office) = (&bench.world, bench.office("office").await);
    bench.service("till", json!({})).await;
    let (crashing, down, well) = (bench.shop("a", &[]).await, bench.shop("b", &[]).await, bench.shop("c", &[]).await);
    for (shop, name, state) in [
        (&crashing, "a", container(json!({ "waiting": { "reason": "CrashLoopBackOff" } }), false)),
        (&well, "c", container(json!({ "running": {} }), true)),
    ] {
        bench.pod("till", name, "10.0.0.1").await;
        shop.patch_status("till", &state).await;
    }
    bench.let_edge_send(&well).await;
    well.until_exported(1).await;
    Answer::of(message(&well.edge.api, "office", "bad")).await.expect(202);
    until("it has been refused", async || office.count() == 1).await;
    office.answer_with(503);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3 {
        Answer::of(message(&well.edge.api, "office", random_hex(&mut random, 100_000))).await.expect(202);
    }
    until_shown(world, "a", "/pods/message", json!("default/till-a: CrashLoopBackOff")).await;
    until_shown(world, "b", "/pods/health", json!("Healthy")).await;
    down.edge.cut().await;
    until_shown(
        world,
        "c",
        "/outbox",
        json!({ "waiting": 3, "messages": 3, "statuses": 0, "events": 0, "setAside": 1 }),
    )
    .await;
    until_shown(world, "b", "/link", json!("Down")).await;

    let asks = json!({ "type": "RecoveryRequested", "status": "True", "lastUpdateTime": "2020-01-01T00:00:00Z" });
    world.admin.patch(&format!("{EDGE_NODES}/b/status"), &json!({ "status": { "conditions": [asks] } })).await.ok();

    // Each of the guide's lists ends with the shop that it is about.
    let lists = blocks_in("guides/monitoring.md", "sh").remove(0);
    for (line, last) in lists.lines().skip(1).zip(["a", "c", "c"]) {
        let words: Vec<_> = line.split_whitespace().skip(1).take(4).collect();
        let table = world.cluster.run("kubectl", &words).await.success();
        let cells: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
        let expected = if last == "a" { ["Unhealthy", "0"] } else { ["Healthy", "3"] };
        assert_eq!((cells[0], &cells[cells.len() - 3..cells.len() - 1]), (last, &expected[..]), "{table}");
    }

    world.cluster.install(&json!({ "kubelet": { "enabled": true }, "monitoring": { "dashboard": true } })).await;
    let maps = world.admin.items("/api/v1/namespaces/holdfast/configmaps?labelSelector=grafana_dashboard=1").await;
    let dashboard: Value = serde_json::from_str(maps[0]["data"]["holdfast.json"].as_str().unwrap()).unwrap();
    let (mut process, prometheus) = prometheus(world).await;
    for panel in dashboard["panels"].as_array().unwrap() {
        let expression = panel["targets"][0]["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        process
            .until(&format!("{} has data", panel["title"]), async || !query(&prometheus, &expression).await.is_empty())
            .await;
    }
    until("each alert names its shop, and no other", async || {
        let alerts = query(&prometheus, r#"ALERTS{edge!=""}"#).await;
        let mut named: Vec<_> =
            alerts.iter().map(|it| json!([it["metric"]["edge"], it["metric"]["alertname"]]).to_string()).collect();
        named.sort();
        named
            == [
                r#"["a","HoldfastEdgeUnhealthy"]"#,
                r#"["b","HoldfastEdgeDown"]"#,
                r#"["b","HoldfastRecoveryRequested"]"#,
                r#"["c","HoldfastMessagesSetAside"]"#,
            ]
    })
    .await;

    crashing.patch_status("till", &container(json!({ "running": {} }), true)).await;
    office.answer_with(200);
    until_shown(world, "a", "/pods", json!({ "health": "Healthy", "unhealthy": 0, "message": "" })).await;
    until_shown(world, "c", "/outbox/waiting", json!(0)).await;
}

#[tokio::test]
async fn the_bytes_are_the_kernels_by_their_cause_and_outlast_restarts() {
    let mut bench = Bench::start(&[]).await;
    let (office, mut shop) = (bench.office("office").await, bench.shop("a", &[]).await);
    bench.let_edge_send(&shop).await;
    bench.world.cluster.grant("maps", &shop.edge.account(), &[rule("", "configmaps", "*")]).await;
    bench.world.cluster.install(&json!({ "kubelet": { "enabled": true }, "cloudAccess": { "rules": [rule("", "configmaps", "list watch")] } })).await;
    shop.until_exported(1).await;
    let mut random = fastrand::Rng::with_seed(2);
    let mut noise = |bytes| Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(bytes));

    bench.world.create_bulky(10, 100_000).await;
    let direct = Api::new(format!("http://{}", shop.routes("office").await[0].1));
    let (exported, messages) = (noise(2_000_000), [(); 2].map(|()| noise(250_000)));
    // At once, so that their chunks cross the link in turns.
    tokio::join!(
        async { shop.edge.api.get(CONFIGMAPS).await.ok() },
        async { direct.send(http::Method::POST, "/", "", exported).await.expect(200) },
        async {
            for body in messages {
                Answer::of(message(&shop.edge.api, "office", body)).await.expect(202);
            }
        },
    );
    until("the messages have arrived", async || office.count() == 3).await;
    let is_near = |shown: &Value, bytes: u64, percent| {
        shown.as_u64().is_some_and(|it| it.abs_diff(bytes) * 100 <= bytes * percent)
    };
    let traffic = async |world: &World| status_of(world, "a").await["traffic"].take();
    until("it has the kernel's count", async || {
        is_near(&traffic(&bench.world).await["bytes"], shop.edge.link.metered_bytes(), 2)
    })
    .await;
    let before = traffic(&bench.world).await;
    // The ConfigMaps pack to a little over half of their size, and discovery comes on top.
    for (cause, bytes, percent) in [("sync", 1_150_000, 8), ("exports", 2_000_000, 1), ("messages", 500_000, 1)] {
        assert!(is_near(&before["byCause"][cause], bytes, percent), "{before}");
    }
    assert_eq!(before["byCause"].as_object().unwrap().values().filter_map(Value::as_u64).sum::<u64>(), before["bytes"]);
    assert_eq!(before["month"], k8s_openapi::jiff::Timestamp::now().strftime("%Y-%m").to_string());

    bench.world.cloud.restart().await;
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        shop.edge.process.signal(signal);
        shop.edge.process.exit().await;
        shop.edge.restart().await;
        shop.edge.online().await;
    }
    let path = format!("{EDGE_NODES}/a/status");
    bench.world.admin.patch(&path, &json!({ "status": { "traffic": null } })).await.ok();
    let bytes = before["bytes"].as_u64().unwrap();
    until("it goes on from there", async || is_near(&traffic(&bench.world).await["bytes"], bytes, 3)).await;

    // As when the month ends in an outage.
    shop.edge.cut().await;
    until_shown(&bench.world, "a", "/link", json!("Down")).await;
    bench.world.admin.patch(&path, &json!({ "status": { "traffic": { "month": "2020-01" } } })).await.ok();
    until_shown(&bench.world, "a", "/traffic/bytes", json!(0)).await;
}
