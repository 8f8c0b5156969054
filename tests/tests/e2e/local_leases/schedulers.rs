//! Two stock kube-schedulers, which stand for any controller that elects a leader.

use std::collections::BTreeSet;

use holdfast_tests::api::{Api, Watch};
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::rule;
use holdfast_tests::process::Process;
use holdfast_tests::relay::Mode;
use holdfast_tests::tools::tool;
use holdfast_tests::world::access;
use holdfast_tests::{World, until, yaml_in};
use serde_json::{Value, json};

use super::GROUP;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const WON: &str = "cquired lease";

async fn scheduler(world: &World, edge: &Edge, token: &str, number: usize) -> Process {
    let config = yaml_in("guides/controller.md")[1].replace("169.254.20.1:10443", &edge.setup.flags[1]);
    std::fs::write(world.cluster.path("scheduler.kubeconfig"), config).unwrap();
    std::fs::write(world.cluster.path("token"), token).unwrap();
    std::fs::copy(edge.setup.data.join("local-ca.crt"), world.cluster.path("local-ca.crt")).unwrap();
    let mut command = world.cluster.command(tool("kube-scheduler").await);
    command.args(["--secure-port=0", "--kubeconfig=scheduler.kubeconfig"]);
    Process::spawn(&mut command, world.cluster.path(&format!("scheduler-{number}.log")))
}

async fn watch(api: &Api) -> Watch {
    api.watch(&format!("{LEASES}?watch=1&fieldSelector=metadata.name=kube-scheduler")).await
}

/// The holders in the next few writes. They are 2 s apart.
async fn holders(api: &Api, writes: usize) -> BTreeSet<String> {
    let (mut watch, mut holders) = (watch(api).await, BTreeSet::new());
    for _ in 0..=writes {
        let event: Value = watch.next().await.unwrap();
        holders.insert(event["object"]["spec"]["holderIdentity"].as_str().unwrap().into());
    }
    holders
}

#[tokio::test]
async fn two_schedulers_keep_one_leader_through_an_outage_and_a_restart() {
    let mut values = access(&[rule(GROUP, "leases", "*")]);
    values["cloudAccess"] = json!({ "rules": [rule("*", "*", "list watch")] });
    let world = World::with(&values, &[]).await;
    let address = holdfast_tests::process::free_address().to_string();
    let flags = ["--tls-listen", &address, "--local-lease", "kube-system/kube-scheduler"];
    let mut edge = world.connect(world.setup("a").await.with_flags(&flags)).await;
    let mut own_lease = rule(GROUP, "leases", "get update");
    own_lease["resourceNames"] = json!(["kube-scheduler"]);
    let rules =
        [rule("*", "*", "list watch"), rule(GROUP, "leases", "create"), own_lease, rule("", "events", "create")];
    world.cluster.account("scheduler", &rules).await;
    let token = world.cluster.run("kubectl", &["create", "token", "scheduler", "--duration", "8760h"]).await.success();

    let mut first = scheduler(&world, &edge, &token, 1).await;
    until("the first leads", async || first.log().contains(WON)).await;
    let mut second = scheduler(&world, &edge, &token, 2).await;
    until("the second stands by", async || second.log().contains("ttempting to acquire leader lease")).await;
    let leader = holders(&edge.api, 1).await;
    world.admin.get(&format!("{LEASES}/kube-scheduler")).await.expect(404);

    // Without renewals the leader would exit after 10 s, and the other would take over after 15.
    edge.link.set(Mode::Silent(None));
    assert_eq!(holders(&edge.api, 3).await, leader);
    edge.restart_offline().await;
    assert_eq!(holders(&edge.api, 6).await, leader);
    assert!(first.is_running() && second.is_running() && !second.log().contains(WON), "{}", first.log());

    first.kill();
    until("the second takes over", async || second.log().contains(WON)).await;
    let successor = holders(&edge.api, 1).await;
    assert!(leader.len() == 1 && successor.len() == 1 && successor != leader);
    edge.reconnect().await;
    assert_eq!(holders(&edge.api, 1).await, successor);
    // It was written offline, in protobuf.
    let said = format!("{} became leader", successor.first().unwrap());
    until("its Event arrives", async || world.admin.get("/api/v1/events").await.text().contains(&said)).await;
}
