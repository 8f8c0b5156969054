//! The same requests go to kube-apiserver and to an edge without its link, and must get the same answers.

use holdfast_tests::api::{Answer, Api, version};
use http::Method;
use serde_json::{Value, json};

use super::{LEASES, LOCK, lease, setup, world};

const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

/// A method, what follows the collection's path, a content type or for a read what is accepted, and a body. `$VERSION`
/// and `$UID` stand for those of the lease `lock`, `$FIRST` for its first version, and `$CONTINUE` for the last token.
type Step = (&'static str, &'static str, &'static str, Value);

fn with(metadata: Value, spec: Value) -> Value {
    let mut lease =
        json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec });
    if lease["metadata"].get("name").is_none() {
        lease["metadata"]["name"] = "lock".into();
    }
    lease
}

fn current(spec: Value) -> Value {
    with(json!({ "resourceVersion": "$VERSION" }), spec)
}

fn metadata(metadata: Value) -> Value {
    json!({ "metadata": metadata })
}

fn owner(uid: &str) -> Value {
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": uid, "uid": uid, "controller": false })
}

#[rustfmt::skip]
fn creates_and_updates() -> Vec<Step> {
    let all = json!({
        "holderIdentity": "a", "leaseDurationSeconds": 15, "leaseTransitions": 0,
        "acquireTime": "2026-01-02T03:04:05.000006Z", "renewTime": "2026-01-02T05:04:05.120000+02:00",
    });
    vec![
        ("GET", "/lock", JSON, Value::Null),
        ("GET", "", JSON, Value::Null),
        ("PATCH", "/lock", MERGE, json!({})),
        ("DELETE", "/lock", JSON, Value::Null),
        ("POST", "?dryRun=All", JSON, lease("lock", "a")),
        ("POST", "?dryRun=Some", JSON, lease("lock", "a")),
        ("POST", "", JSON, with(json!({ "labels": { "a": "1", "b": "" }, "annotations": { "A/b": "c" } }), all.clone())),
        ("POST", "", JSON, lease("lock", "b")),
        ("POST", "", JSON, json!({ "metadata": { "name": "bare", "uid": "1", "creationTimestamp": null } })),
        ("POST", "", JSON, json!({ "metadata": { "name": "versioned", "resourceVersion": "5" } })),
        ("POST", "", JSON, json!({ "metadata": { "name": "astray", "namespace": "other" } })),
        ("POST", "", JSON, json!({ "metadata": { "name": "Upper" } })),
        ("POST", "", JSON, json!({})),
        ("POST", "", JSON, json!([])),
        ("POST", "", JSON, json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "map" } })),
        ("POST", "", JSON, json!({ "metadata": { "name": "odd", "odd": 1 }})),
        ("POST", "?fieldValidation=Strict", JSON, json!({ "metadata": { "name": "odder" }, "spec": { "odd": 1 } })),
        ("POST", "?fieldValidation=Ignore", JSON, json!({ "metadata": { "name": "odder" }, "spec": { "odd": 1 } })),
        ("POST", "?fieldManager=%0A", JSON, lease("managed", "a")),
        ("POST", "", JSON, json!({ "metadata": { "name": "twice", "ownerReferences": [owner("1"), owner("1")] } })),
        ("POST", "", "text/plain", lease("text", "a")),
        ("POST", "/lock", JSON, lease("lock", "a")),
        ("PUT", "/lock", JSON, lease("lock", "blind")),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$VERSION", "labels": { "a": "1" } }), all.clone())),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$VERSION", "labels": { "a": "1" } }), all)),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$FIRST" }), json!({}))),
        ("PUT", "/lock?fieldManager=other", JSON, current(json!({ "holderIdentity": "", "leaseDurationSeconds": 15 }))),
        ("PUT", "/lock?dryRun=All", JSON, current(json!({ "holderIdentity": "dry" }))),
        ("PUT", "/lock", JSON, current(json!({ "leaseDurationSeconds": 0, "leaseTransitions": -1 }))),
        ("PUT", "/lock", JSON, current(json!({ "leaseDurationSeconds": "15" }))),
        ("PUT", "/lock", JSON, current(json!({ "renewTime": "2026-01-02T03:04:05Z" }))),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$VERSION", "uid": "other" }), json!({}))),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$VERSION", "labels": { "a b": "c" } }), json!({}))),
        ("PUT", "/lock", JSON, with(json!({ "resourceVersion": "$VERSION", "uid": "$UID", "creationTimestamp": "2000-01-01T00:00:00Z" }), json!({ "holderIdentity": "c" }))),
        ("PUT", "/lock", JSON, lease("other", "a")),
        ("PUT", "/put", JSON, with(json!({ "name": "put", "uid": "gone" }), json!({}))),
        ("PUT", "/put", JSON, with(json!({ "name": "put", "resourceVersion": "$VERSION", "labels": { "a": "1" } }), json!({}))),
    ]
}

#[rustfmt::skip]
fn patches() -> Vec<Step> {
    vec![
        ("PATCH", "/lock", MERGE, json!({ "metadata": { "labels": { "a": "2" } }, "spec": { "leaseTransitions": 1 } })),
        ("PATCH", "/lock", MERGE, json!({})),
        ("PATCH", "/lock", MERGE, json!({ "metadata": { "resourceVersion": "$FIRST" }, "spec": { "holderIdentity": "d" } })),
        ("PATCH", "/lock", MERGE, json!({ "metadata": { "resourceVersion": "$VERSION" }, "spec": { "holderIdentity": null } })),
        ("PATCH", "/lock", MERGE, metadata(json!({ "uid": "other" }))),
        ("PATCH", "/lock", MERGE, metadata(json!({ "name": "other" }))),
        ("PATCH", "/lock", MERGE, json!({ "spec": { "leaseDurationSeconds": -1 } })),
        ("PATCH", "/lock?force=true", MERGE, json!({})),
        ("PATCH", "/lock", JSON, json!({})),
        ("PATCH", "/lock", JSON_PATCH, json!([{ "op": "test", "path": "/spec/leaseTransitions", "value": 1 }, { "op": "add", "path": "/spec/holderIdentity", "value": "e" }])),
        ("PATCH", "/lock", JSON_PATCH, json!([{ "op": "test", "path": "/spec/holderIdentity", "value": "f" }])),
        ("PATCH", "/lock", JSON_PATCH, json!({})),
        ("PATCH", "/lock", STRATEGIC, metadata(json!({ "labels": { "a": "1" }, "ownerReferences": [owner("1")] }))),
        ("PATCH", "/lock", STRATEGIC, metadata(json!({ "finalizers": ["a.b/c"], "ownerReferences": [owner("2")] }))),
        ("PATCH", "/lock", STRATEGIC, metadata(json!({ "finalizers": ["a.b/d"], "ownerReferences": [{ "uid": "1", "$patch": "delete" }] }))),
        ("PATCH", "/lock", STRATEGIC, metadata(json!({ "$deleteFromPrimitiveList/finalizers": ["a.b/d"], "labels": { "$patch": "replace", "c": "3" } }))),
        ("PATCH", "/applied", APPLY, lease("applied", "a")),
        ("PATCH", "/applied?fieldManager=a", APPLY, with(json!({ "name": "applied", "labels": { "a": "1" } }), json!({ "holderIdentity": "a", "leaseTransitions": 0 }))),
        ("PATCH", "/applied?fieldManager=b", APPLY, lease("applied", "b")),
        ("PATCH", "/applied?fieldManager=b", APPLY, lease("applied", "a")),
        ("PATCH", "/applied?fieldManager=a", APPLY, with(json!({ "name": "applied" }), json!({ "leaseDurationSeconds": 5 }))),
        ("PATCH", "/applied?fieldManager=a", APPLY, with(json!({ "name": "applied" }), json!({ "leaseDurationSeconds": 5 }))),
        ("PATCH", "/applied?fieldManager=c&force=true", APPLY, lease("applied", "c")),
        ("PATCH", "/applied", MERGE, json!({ "spec": { "holderIdentity": "d" } })),
        ("PATCH", "/applied?fieldManager=c", APPLY, lease("applied", "c")),
        ("PATCH", "/lock?fieldManager=c&force=true", APPLY, with(json!({ "resourceVersion": "$FIRST" }), json!({ "holderIdentity": "c" }))),
        ("PATCH", "/lock?fieldManager=c", APPLY, json!({ "spec": {} })),
        ("PATCH", "/applied", MERGE, json!({ "spec": { "renewTime": "1970-01-01T00:00:00.000000Z" } })),
        ("PATCH", "/applied?fieldManager=e", APPLY, with(json!({ "name": "applied" }), json!({ "holderIdentity": null }))),
        ("PATCH", "/applied?fieldManager=e&force=true", APPLY, with(json!({ "name": "applied" }), json!({ "holderIdentity": null, "renewTime": null, "leaseTransitions": 2 }))),
        ("PATCH", "/applied?fieldManager=f", APPLY, with(json!({ "name": "applied" }), json!({ "renewTime": null }))),
        ("PATCH", "/applied//", MERGE, json!({ "spec": { "holderIdentity": "f" } })),
        ("PATCH", "/applied/%2F", MERGE, json!({ "spec": { "holderIdentity": "g" } })),
    ]
}

#[rustfmt::skip]
fn reads_and_deletes() -> Vec<Step> {
    vec![
        ("GET", "/lock", "application/vnd.kubernetes.protobuf;q=0.5,application/json", Value::Null),
        ("GET", "/lock", "application/json;as=Table;v=v1;g=meta.k8s.io", Value::Null),
        ("GET", "", "application/json;as=Table;v=v1;g=meta.k8s.io", Value::Null),
        ("GET", "", "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io", Value::Null),
        ("GET", "?labelSelector=a=1", JSON, Value::Null),
        ("GET", "?fieldSelector=metadata.name!=lock", JSON, Value::Null),
        ("GET", "?fieldSelector=spec.holderIdentity=a", JSON, Value::Null),
        ("GET", "?resourceVersion=$FIRST&resourceVersionMatch=Exact", JSON, Value::Null),
        ("GET", "?limit=2", JSON, Value::Null),
        ("DELETE", "/odd", JSON, Value::Null),
        ("GET", "?limit=20&continue=$CONTINUE", JSON, Value::Null),
        ("DELETE", "/lock", JSON, json!({ "preconditions": { "uid": "other" } })),
        ("DELETE", "/lock", JSON, json!({ "preconditions": { "resourceVersion": "$FIRST" } })),
        ("DELETE", "/bare", JSON, json!({ "dryRun": ["All"] })),
        ("DELETE", "/lock", JSON, json!({ "preconditions": { "uid": "$UID", "resourceVersion": "$VERSION" } })),
        ("DELETE", "/lock", JSON, Value::Null),
        ("PATCH", "/lock", MERGE, metadata(json!({ "finalizers": ["a.b/c", "a.b/e"] }))),
        ("PATCH", "/lock", MERGE, metadata(json!({ "finalizers": null }))),
        ("GET", "/lock", JSON, Value::Null),
        ("DELETE", "?labelSelector=a=1", JSON, Value::Null),
        ("GET", "", JSON, Value::Null),
    ]
}

/// What cannot be the same on two servers, or is for people.
fn blur(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(blur),
        Value::Object(members) => {
            if let Some(Value::Array(managers)) = members.get_mut("managedFields") {
                // They are ordered by their second, and one that has changed nothing may have none.
                managers.iter_mut().for_each(|it| it["time"] = Value::Null);
                managers.sort_by_key(|it| format!("{}{}", it["operation"], it["manager"]));
            }
            if let Some(Value::Array(cells)) = members.get_mut("cells") {
                cells[2] = "an age".into();
            }
            if let Some(Value::Array(causes)) = members.get_mut("causes") {
                // The apiserver validates some things twice, and says so twice.
                causes.dedup();
            }
            let own = "continue creationTimestamp deletionTimestamp description message resourceVersion uid";
            for (name, member) in members {
                match member.as_str() {
                    Some(text) if own.split(' ').any(|it| it == name) && text.len() != 1 => *member = "some".into(),
                    Some(_) if name == "resourceVersion" => *member = "some".into(),
                    _ => blur(member),
                }
            }
        }
        _ => {}
    }
}

struct Side {
    api: Api,
    lock: Value,
    first: String,
    token: String,
}

impl Side {
    fn fill(&self, text: &str) -> String {
        let of = |name: &str| self.lock["metadata"][name].as_str().unwrap_or_default();
        let text = text.replace("$VERSION", of("resourceVersion")).replace("$UID", of("uid"));
        text.replace("$FIRST", &self.first).replace("$CONTINUE", &self.token)
    }

    /// The answer, and whether `lock` has a new version after it.
    async fn take(&mut self, (method, rest, media, body): &Step) -> Value {
        let request = self.api.request(method.parse::<Method>().unwrap(), &self.fill(&format!("{LEASES}{rest}")));
        let request = request.header(if *method == "GET" { "accept" } else { "content-type" }, *media);
        let answer =
            Answer::of(request.body(if body.is_null() { String::new() } else { self.fill(&body.to_string()) })).await;
        let mut body = answer.json();
        if let Some(token) = body["metadata"]["continue"].as_str() {
            self.token = token.into();
        }
        let before = std::mem::replace(&mut self.lock, self.api.get(LOCK).await.json());
        if self.first.is_empty() && self.lock["kind"] == "Lease" {
            self.first = version(&self.lock).to_string();
        }
        blur(&mut body);
        let is_new = before["metadata"]["resourceVersion"] != self.lock["metadata"]["resourceVersion"];
        json!({ "code": answer.code, "warning": answer.header("warning"), "body": body, "is new": is_new })
    }

    async fn events(&self, options: &str) -> Value {
        let path = self.fill(&format!("{LEASES}?watch=1&timeoutSeconds=1&{options}"));
        let mut events = self.api.watch(&path).await.rest().await.into();
        blur(&mut events);
        events
    }
}

#[tokio::test]
async fn local_leases_act_as_the_apiservers_do() {
    let world = world(&[]).await;
    let edge = world.connect(setup(&world, "default/*").await).await;
    edge.api.get(LOCK).await.expect(404);
    edge.cut().await;
    let [mut theirs, mut ours] = [&world.admin, &edge.api].map(|api| Side {
        api: api.clone(),
        lock: Value::Null,
        first: String::new(),
        token: String::new(),
    });
    let mut differences = Vec::new();
    for step in [creates_and_updates(), patches(), reads_and_deletes()].concat() {
        let (expected, found) = (theirs.take(&step).await, ours.take(&step).await);
        if expected != found {
            differences.push(format!("{step:?}\napiserver: {expected}\nedge:      {found}"));
        }
    }
    let watches = [
        "",
        "resourceVersion=$FIRST",
        "resourceVersion=$FIRST&labelSelector=a=1",
        "resourceVersion=$FIRST&fieldSelector=metadata.name=lock",
    ];
    for options in watches {
        let (expected, found) = tokio::join!(theirs.events(options), ours.events(options));
        let mut pairs = expected.as_array().unwrap().iter().enumerate().map(|(place, event)| (event, &found[place]));
        assert!(expected[0].is_object());
        if expected != found {
            differences.push(format!(
                "the watch {options}: {:?}",
                pairs.find(|(a, b)| a != b).map(|(a, b)| format!("{a}\n{b}"))
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));

    // client-go lists again after either.
    let too_new = ours.api.get(&format!("{LEASES}?resourceVersion=99999")).await;
    assert!(too_new.expect(504).contains("ResourceVersionTooLarge"));
    assert_eq!(ours.events("resourceVersion=99999").await[0]["object"]["code"], 410);
    let generated = ours.api.post(LEASES, &metadata(json!({ "generateName": "a-" }))).await.ok();
    assert_eq!(holdfast_tests::api::name(&generated).len(), 7);
}
