//! Unmodified clients: kubectl and kube-rs.

use std::process::Stdio;

use futures::StreamExt;
use holdfast_tests::api::Answer;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, GROUP, configmap, crontab_crd, custom, deployment, labels, rule};
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

fn without_ages(table: &str) -> Vec<Vec<&str>> {
    let is_age = |word: &&str| word.starts_with(char::is_numeric) && word.ends_with(['s', 'm']);
    table.lines().map(|line| line.split_whitespace().filter(|word| !is_age(word)).collect()).collect()
}

const HEALTH: [&str; 3] = ["/healthz", "/livez", "/readyz"];

#[tokio::test]
async fn kubectl_works_offline_with_an_empty_cache() {
    let world = World::with(&access(&["", "apps", GROUP].map(|group| rule(group, "*", "*"))), &[]).await;
    world.cluster.create_crd(&crontab_crd()).await;
    let mut edge = world.edge("a").await;
    let objects = [
        deployment("web"),
        configmap("one", json!({ "a": "1" })),
        configmap("two", json!({})),
        custom("CronTab", "one"),
    ];
    std::fs::write(edge.setup.home.join("all.json"), objects.map(|it| it.to_string()).join("\n")).unwrap();
    assert_eq!(edge.kubectl("apply -f all.json").await.success().matches(" created").count(), 4);
    edge.kubectl("wait cm/one --for=jsonpath={.data.of}=one").await.success();
    edge.kubectl("delete cm two").await.success();
    edge.kubectl("get cm,deploy,crontabs,ns -A").await.success();
    let once_used = [
        "explain deployment.spec.replicas",
        "explain crontab",
        "describe deploy web",
        "describe cm one",
        "describe crontab one",
    ];
    let mut online = Vec::new();
    for arguments in once_used {
        online.push(edge.kubectl(arguments).await.success());
    }

    edge.restart_offline().await;
    for (arguments, online) in once_used.into_iter().zip(online) {
        assert_eq!(edge.kubectl(arguments).await.success(), online);
    }
    let reads = "get cm; get deploy -o wide; get deployments.apps web -o yaml; get configmaps -A; get cm -l a=1 --show-labels; get crontab one; \
                 get ns -o name; get cm -A --chunk-size=1 -o json; api-resources -o wide; api-versions; version";
    for arguments in reads.split("; ") {
        let direct = world.cluster.run("kubectl", &arguments.split(' ').collect::<Vec<_>>()).await.success();
        assert_eq!(without_ages(&edge.kubectl(arguments).await.success()), without_ages(&direct), "{arguments}");
    }
    assert!(edge.kubectl("get cm").await.stderr.contains("Warning: holdfast: the cluster cannot be reached"));
    assert!(edge.kubectl("get secrets").await.stderr.contains("does not hold secrets"));

    let mut watch = tokio::process::Command::from(edge.kubectl_command("get crontabs -w --no-headers").await);
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next = async || {
        tokio::time::timeout(std::time::Duration::from_secs(60), lines.next_line()).await.unwrap().unwrap().unwrap()
    };
    assert!(next().await.starts_with("one "));
    world.admin.post(CRONTABS, &custom("CronTab", "two")).await.ok();
    edge.reconnect().await;
    assert!(next().await.starts_with("two "));
}

#[tokio::test]
async fn reflectors_end_equal_to_the_cluster() {
    let mut world = World::start().await;
    let mut edge = world.edge("a").await;
    world.create(&["a", "b", "c"]).await;
    let client = kube::Client::try_from(kube::Config::new(edge.api.base.parse().unwrap())).unwrap();
    let stores =
        [watcher::Config::default().page_size(2), watcher::Config::default().streaming_lists()].map(|config| {
            let (store, writer) = reflector::store::<ConfigMap>();
            let events = watcher(kube::Api::namespaced(client.clone(), "default"), config).default_backoff();
            tokio::spawn(reflector(writer, events).for_each(async |_| {}));
            store
        });
    for round in 0..4 {
        match round {
            0 => edge.cut().await,
            1 => edge.restart_offline().await,
            2 => world.cloud.restart().await,
            _ => edge.restart().await,
        }
        world.create(&[&format!("new-{round}")]).await;
        world.admin.patch(&format!("{CONFIGMAPS}/a"), &labels(json!({ "round": round.to_string() }))).await.ok();
        world.admin.delete(&format!("{CONFIGMAPS}/{}", ["b", "c", "new-0", "new-2"][round])).await.ok();
        edge.reconnect().await;
        let expected: Vec<ConfigMap> = serde_json::from_value(world.admin.items(CONFIGMAPS).await.into()).unwrap();
        for store in &stores {
            until("the reflector equals the cluster", async || {
                let mut held: Vec<_> = store.state().iter().map(|it| (**it).clone()).collect();
                held.sort_by_key(ResourceExt::name_any);
                held == expected
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_health_check_may_use_head() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    for _ in ["online", "offline"] {
        for (api, path) in [&world.admin, &edge.api].into_iter().flat_map(|api| HEALTH.map(|path| (api, path))) {
            assert_eq!(Answer::of(api.request(http::Method::HEAD, path)).await.expect(200), "");
        }
        edge.restart_offline().await;
    }
}
