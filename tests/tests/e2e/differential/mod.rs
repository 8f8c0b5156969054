//! Sends the same requests to kube-apiserver, a connected edge and an edge that was restarted offline.

mod fixtures;
mod requests;

use std::collections::BTreeSet;

use futures::StreamExt;
use holdfast_tests::api::{Answer, Api, version};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::objects::{GROUP, rule};
use holdfast_tests::world::access;
use holdfast_tests::{World, repository, until};
use serde_json::{Value, json};

use self::fixtures::RESOURCES;
use self::requests::Request;

/// How often a request whose answer depends on the time is sent again, until both sides answer within one second.
const TRIES_WITH_TIME: usize = 20;

/// A reply, or all pages of one.
#[derive(Debug, Clone, PartialEq)]
struct Seen {
    code: u16,
    content_type: String,
    /// The pages, or a watch's events.
    documents: Vec<Value>,
}

async fn observe(api: &Api, request: &Request, accept: &str) -> Seen {
    let mut target = request.target.clone();
    let mut documents = Vec::new();
    loop {
        let answer: Answer = api.get_as(&target, accept).await;
        let content_type = answer.header("content-type").unwrap_or_default().to_owned();
        if content_type.starts_with("application/json") {
            documents
                .extend(serde_json::Deserializer::from_slice(&answer.body).into_iter::<Value>().map(Result::unwrap));
        } else {
            documents.push(answer.text().into());
        }
        let Some(token) =
            documents.last().and_then(|page| page["metadata"]["continue"].as_str()).filter(|token| !token.is_empty())
        else {
            return Seen { code: answer.code, content_type, documents };
        };
        let (path, query) = request.target.split_once('?').unwrap();
        let kept: Vec<_> = query.split('&').filter(|pair| !pair.starts_with("resourceVersion")).collect();
        target = format!("{path}?{}&continue={token}", kept.join("&"));
    }
}

fn is_list(document: &Value) -> bool {
    document.get("items").is_some() || document.get("rows").is_some()
}

fn entries(page: &Value) -> usize {
    ["items", "rows"].iter().filter_map(|key| page[key].as_array()).map(Vec::len).sum()
}

fn status(seen: &Seen) -> &Value {
    seen.documents.first().map_or(&Value::Null, |first| if first["type"] == "ERROR" { &first["object"] } else { first })
}

fn remove_version_annotation(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.remove("deprecated.daemonset.template.generation");
            members.values_mut().for_each(remove_version_annotation);
            members.retain(|name, value| name != "annotations" || *value != json!({}));
        }
        Value::Array(items) => items.iter_mut().for_each(remove_version_annotation),
        _ => {}
    }
}

struct Comparison<'a> {
    request: &'a Request,
    offline: bool,
    /// The edge's log reaches back to every version that the requests name.
    has_history: bool,
    expected: Seen,
    actual: Seen,
    allowed: Vec<&'static str>,
}

impl Comparison<'_> {
    /// Changes both sides, and notes the difference if that has removed one.
    fn allow(&mut self, name: &'static str, erase: impl Fn(&mut Vec<Value>)) {
        let before = (self.expected.clone(), self.actual.clone());
        erase(&mut self.expected.documents);
        erase(&mut self.actual.documents);
        if before.0 != before.1 && before != (self.expected.clone(), self.actual.clone()) {
            self.allowed.push(name);
        }
    }

    /// The difference that explains another outcome altogether.
    fn other_outcome(&self) -> Option<&'static str> {
        let Request { target, accept, needs_link } = self.request;
        let is_exact = target.contains("Match=Exact")
            || (target.contains("limit=") && !target.contains("Match=") && target.contains("resourceVersion="));
        match (self.expected.code, status(&self.actual)["code"].as_u64().unwrap_or(self.actual.code.into())) {
            (_, 503) if self.offline && *needs_link => Some("not-held"),
            (200, 410) if (self.offline && is_exact) || (!self.has_history && target.contains("watch=")) => {
                Some("history")
            }
            (_, 406) if accept == "application/yaml" => Some("json-only"),
            (406, _) if accept == "application/*" => Some("odd-accept"),
            (500, 406) if accept.contains("PartialObjectMetadataList") && target.contains("crontabs/") => {
                Some("odd-accept")
            }
            (403, 404) if self.offline => Some("unknown-resource"),
            _ => None,
        }
    }

    fn judge(mut self) -> Result<Vec<&'static str>, String> {
        if let Some(name) = self.other_outcome() {
            return Ok(vec![name]);
        }
        if [400, 406, 500].contains(&self.expected.code) && (self.offline || self.expected.code == 406) {
            self.allow("wording", |documents| {
                for status in documents.iter_mut().filter_map(Value::as_object_mut) {
                    status.remove("message");
                    status.remove(if status.get("code") == Some(&json!(406)) { "details" } else { "" });
                }
            });
        }
        if self.request.target.contains("daemonsets") && self.request.accept.contains("as=") {
            self.allow("version-annotations", |documents| documents.iter_mut().for_each(remove_version_annotation));
        }
        self.allow("bookmarks", |events| {
            let ends_initial_events =
                |event: &Value| event["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true";
            events.retain(|event| event["type"] != "BOOKMARK" || ends_initial_events(event));
            events
                .iter_mut()
                .filter(|event| event["type"] == "BOOKMARK")
                .for_each(|event| event["object"] = event["object"]["kind"].take());
        });
        if self.request.target.contains("Selector=") {
            self.allow("last-page", |pages| {
                if pages.len() > 1 && pages.last().is_some_and(|page| is_list(page) && entries(page) == 0) {
                    let metadata = pages.pop().unwrap()["metadata"].take();
                    pages.last_mut().unwrap()["metadata"] = metadata;
                }
            });
        }
        let versions = |seen: &Seen| -> BTreeSet<_> {
            seen.documents.iter().filter(|it| is_list(it) && it["metadata"] != json!({})).map(version).collect()
        };
        let (ours, theirs) = (versions(&self.actual), versions(&self.expected));
        let path = self.request.target.split('?').next().unwrap_or_default().trim_end_matches('/');
        let is_collection =
            !self.request.accept.contains("as=Table") || RESOURCES.iter().any(|it| path.ends_with(it.1));
        // A Table of one object has that object's version.
        if (ours != theirs || self.actual.documents.len() > 1) && !ours.is_empty() && is_collection {
            let items = self.actual.documents.iter().flat_map(|page| page["items"].as_array()).flatten();
            assert!(
                ours.len() == 1 && items.map(version).max() <= ours.first().copied(),
                "{:?}: {ours:?}",
                self.request
            );
            self.allow("list-version", |pages| {
                for metadata in pages.iter_mut().filter(|it| is_list(it)).map(|page| &mut page["metadata"]) {
                    metadata["resourceVersion"] = json!("");
                    metadata.get_mut("continue").into_iter().for_each(|token| *token = json!(*token != ""));
                }
            });
        }
        if self.expected == self.actual {
            return Ok(self.allowed);
        }
        let [expected, actual] = [&self.expected, &self.actual]
            .map(|seen| format!("{} {} {}", seen.code, seen.content_type, json!(seen.documents)));
        let same = expected.chars().zip(actual.chars()).take_while(|(a, b)| a == b).count();
        let excerpt = |text: &str| text.chars().skip(same.saturating_sub(60)).take(260).collect::<String>();
        Err(format!(
            "{:?}, offline: {}\n  apiserver: {}\n  edge:      {}",
            self.request,
            self.offline,
            excerpt(&expected),
            excerpt(&actual)
        ))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    /// Online, and it learns of each scope from the requests.
    Cold,
    /// Online, and it has followed everything since before the changes.
    Warm,
    Offline,
}

async fn compare(
    direct: &Api,
    edge: &Api,
    request: &Request,
    condition: Condition,
) -> Result<Vec<&'static str>, String> {
    // Where the edge answers in JSON although the client prefers protobuf, the apiserver's JSON is the reference.
    let json_only = request.accept.strip_prefix("application/vnd.kubernetes.protobuf, ");
    let (expected, actual) = tokio::join!(
        observe(direct, request, json_only.unwrap_or(&request.accept)),
        observe(edge, request, &request.accept)
    );
    let (expected, allowed) = match json_only {
        Some(_) if actual.content_type.contains("protobuf") => {
            (observe(direct, request, &request.accept).await, Vec::new())
        }
        Some(_) => (expected, vec!["json-only"]),
        None => (expected, Vec::new()),
    };
    let (offline, has_history) = (condition == Condition::Offline, condition != Condition::Cold);
    Comparison { request, offline, has_history, expected, actual, allowed }.judge()
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_are_those_of_the_apiserver() {
    let groups = [
        "",
        "apps",
        "batch",
        "certificates.k8s.io",
        "coordination.k8s.io",
        "resource.k8s.io",
        "rbac.authorization.k8s.io",
        GROUP,
    ];
    // Not every release has streaming lists on by default.
    let cluster =
        Cluster::with_flags(&["--disable-admission-plugins=ServiceAccount", "--feature-gates=WatchList=true"]).await;
    let world = World::on(cluster, &access(&groups.map(|group| rule(group, "*", "get list watch"))), &[]).await;
    fixtures::install_crds(&world).await;
    fixtures::fill(&world).await;
    let (online, mut offline, warm) = (world.edge("a").await, world.edge("b").await, world.edge("c").await);
    let everything: Vec<_> = fixtures::resources(&world)
        .await
        .iter()
        .map(|(prefix, plural, _)| format!("{prefix}/{plural}"))
        .chain(["/api/v1/events?fieldSelector=involvedObject.name=one".into()])
        .collect();
    for path in &everything {
        offline.api.get(path).await.ok();
        warm.api.get(path).await.ok();
    }
    let from = version(&world.admin.get("/api/v1/nodes").await.ok());
    fixtures::change(&world).await;
    for path in &everything {
        offline.api.get(path).await.ok();
    }
    until("discovery has both CRDs", async || {
        offline.api.get(&format!("/apis/{GROUP}/v1")).await.text().contains("flock")
    })
    .await;
    offline.restart_offline().await;

    let headers = [("impersonate-user", online.account()), ("impersonate-group", "holdfast:edges".into())];
    let direct = world.admin.with_headers(&headers);
    let seed = std::env::var("HOLDFAST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut requests: Vec<_> = (0..1000).map(|_| requests::generate(&mut random, from)).collect();
    requests.extend(requests::table(from));

    let comparisons = requests.iter().flat_map(|request| {
        let resumes = request.target.contains("watch=") && request.target.contains(&format!("resourceVersion={from}"));
        let edges = [(&online, Condition::Cold), (&offline, Condition::Offline), (&warm, Condition::Warm)];
        let (edges, direct) = (edges.into_iter().take(if resumes { 3 } else { 2 }), &direct);
        edges.map(move |(edge, condition)| async move {
            let compare = move || compare(direct, &edge.api, request, condition);
            (request, compare().await, compare)
        })
    });
    let (mut allowed, mut failures) = (BTreeSet::new(), Vec::new());
    let verdicts: Vec<_> = futures::stream::iter(comparisons).buffer_unordered(12).collect().await;
    for (request, mut verdict, compare) in verdicts {
        // Time may have passed between the two answers. With no other request under way, they come closer together.
        for _ in 0..TRIES_WITH_TIME {
            if verdict.is_ok() || !request.depends_on_time() || !failures.is_empty() {
                break;
            }
            verdict = compare().await;
        }
        match verdict {
            Ok(names) => allowed.extend(names),
            Err(difference) => failures.push(difference),
        }
    }
    assert!(
        failures.is_empty(),
        "{} of {} requests differ:\n{}",
        failures.len(),
        requests.len(),
        failures[..failures.len().min(40)].join("\n")
    );

    let manual = std::fs::read_to_string(repository().join("docs/reference/api.md")).unwrap();
    let rows = manual
        .split("## Differences")
        .nth(1)
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(allowed, rows.collect());
}
