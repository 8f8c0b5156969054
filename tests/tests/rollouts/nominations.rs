//! Whether a pod gives way, when a fence has refused its successor on another node.

use std::collections::HashMap;

use holdfast_cloud::rollouts::kinds::{Fence, Holder, Node, OldPods, Pod, Refusal};
use holdfast_cloud::rollouts::situation::{Report, Situation};
use holdfast_cloud::rollouts::workload::Workload;
use holdfast_proto::api::workload::Kind;
use holdfast_proto::wire::PodRollout;
use holdfast_proto::wire::rollouts::Handover;
use holdfast_tests::workloads::Shape;
use serde_json::{from_value, json};

/// A Deployment with `Recreate` whose template prefers the node `b`.
fn workload() -> Workload {
    let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": ["b"] }] });
    let preferred = json!({ "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 1, "preference": term }] });
    let mut object = Shape::Recreate.manifest(json!({ "affinity": { "nodeAffinity": preferred } }));
    object["metadata"] = json!({ "uid": "owner" });
    object["spec"]["replicas"] = 1.into();
    let owner = json!({ "apiVersion": "apps/v1", "kind": "", "name": "till", "uid": "owner" });
    let revision = |number: &str, spec| {
        let labels = json!({ "pod-template-hash": number });
        let metadata = json!({ "name": number, "uid": "owner", "labels": labels, "ownerReferences": [owner] });
        from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
    };
    let revisions =
        vec![revision("1", Shape::Recreate.manifest(json!({}))["spec"].take()), revision("2", object["spec"].clone())];
    Workload::new(Kind::Deployment, from_value(object).unwrap(), revisions).unwrap()
}

/// Whether the pod that the node `a` has taken out of the cluster is told to stop, an hour after the refusal.
fn gives_way(preferred: Node, refusal: Refusal) -> bool {
    let (owner_uid, name) = (String::from("owner"), String::from("till"));
    let successor = Pod {
        uid: "2".into(),
        revision: "2".into(),
        owner_uid: owner_uid.clone(),
        refusal: Some(refusal),
        ..Pod::default()
    };
    let old = PodRollout {
        uid: "1".into(),
        revision: "1".into(),
        name,
        owner_uid,
        is_replaced: true,
        ..PodRollout::default()
    };
    let holders = [("a".into(), Holder { connected_at: 0, pods: OldPods::Serving })].into();
    let situation = Situation {
        name: &"Deployment/default/till".parse().unwrap(),
        workload: Some(&workload()),
        pods: [("", vec![&successor])].into(),
        nodes: &HashMap::from([("a".into(), ready()), ("b".into(), preferred)]),
        reports: [("a", Report { connected_at: 0, pods: vec![old] })].into(),
        fences: [(None, Fence { holders, ..Fence::default() })].into(),
        now: 3600,
    };
    situation.rollout_on("a").unwrap().pods[0].handover() == Handover::Never
}

fn ready() -> Node {
    Node { is_ready: true, ..Node::default() }
}

#[test]
fn a_pod_gives_way_only_to_a_preferred_node_that_can_take_it() {
    let untried = || Refusal { nominated_at: -1, ..Refusal::default() };
    assert!(gives_way(ready(), untried()));
    assert!(!gives_way(Node { is_cordoned: true, ..ready() }, untried()));
    assert!(!gives_way(Node::default(), untried()));
}

#[test]
fn a_pod_waits_for_a_scheduler_that_has_not_tried_its_nomination() {
    let nominated_at = |nominated_at| Refusal { nominated_node: "a".into(), nominated_at, ..Refusal::default() };
    assert!(!gives_way(Node::default(), nominated_at(3300)));
    assert!(gives_way(Node::default(), nominated_at(0)), "it may never clear the nomination");
    assert!(gives_way(Node::default(), Refusal::default()), "it has tried, and cleared the nomination");
}
