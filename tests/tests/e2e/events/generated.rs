//! Each field of a Lease and of an Event takes many values, good and bad. The same write goes to kube-apiserver and to an
//! edge without its link, and both must refuse it or make the same object.

use holdfast_tests::World;
use holdfast_tests::api::{Answer, Api};
use holdfast_tests::objects::rule;
use holdfast_tests::world::access;
use http::Method;
use prost::encoding::{bytes, int64};
use serde_json::{Value, json};

use super::{CORE, V1, event, event_v1, write_in_both_groups, writer_rules};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
/// In a body it is replaced with the first two bytes of a character of three.
pub const CUT: &str = "\u{e000}";
/// In JSON it is replaced with half of a surrogate pair.
const HALF: &str = "\u{e001}";

/// The name, the tag in protobuf and the type of each field.
type Fields = &'static [(&'static str, u32, Type)];

#[derive(Clone, Copy)]
pub enum Type {
    Text,
    Number,
    Flag,
    Time,
    Map,
    List(&'static Type),
    Object(Fields),
}

use Type::{Flag, List, Map, Number, Object, Text, Time};

#[rustfmt::skip]
mod types {
    use super::*;

    const OWNER: Type = Object(&[
        ("kind", 1, Text), ("name", 3, Text), ("uid", 4, Text), ("apiVersion", 5, Text), ("controller", 6, Flag),
        ("blockOwnerDeletion", 7, Flag),
    ]);
    const METADATA: Type = Object(&[
        ("name", 1, Text), ("generateName", 2, Text), ("namespace", 3, Text), ("selfLink", 4, Text), ("uid", 5, Text),
        ("resourceVersion", 6, Text), ("generation", 7, Number), ("creationTimestamp", 8, Time),
        ("deletionTimestamp", 9, Time), ("deletionGracePeriodSeconds", 10, Number), ("labels", 11, Map),
        ("annotations", 12, Map), ("ownerReferences", 13, List(&OWNER)), ("finalizers", 14, List(&Text)),
        ("managedFields", 17, List(&Object(&[]))),
    ]);
    const REFERENCE: Type = Object(&[
        ("kind", 1, Text), ("namespace", 2, Text), ("name", 3, Text), ("uid", 4, Text), ("apiVersion", 5, Text),
        ("resourceVersion", 6, Text), ("fieldPath", 7, Text),
    ]);
    const SOURCE: Type = Object(&[("component", 1, Text), ("host", 2, Text)]);
    const SERIES: Type = Object(&[("count", 1, Number), ("lastObservedTime", 2, Time)]);
    const SPEC: Type = Object(&[
        ("holderIdentity", 1, Text), ("leaseDurationSeconds", 2, Number), ("acquireTime", 3, Time), ("renewTime", 4, Time),
        ("leaseTransitions", 5, Number),
    ]);

    pub const LEASE: Type = Object(&[("metadata", 1, METADATA), ("spec", 2, SPEC)]);
    pub const EVENT: Type = Object(&[
        ("metadata", 1, METADATA), ("involvedObject", 2, REFERENCE), ("reason", 3, Text), ("message", 4, Text),
        ("source", 5, SOURCE), ("firstTimestamp", 6, Time), ("lastTimestamp", 7, Time), ("count", 8, Number),
        ("type", 9, Text), ("eventTime", 10, Time), ("series", 11, SERIES), ("action", 12, Text), ("related", 13, REFERENCE),
        ("reportingComponent", 14, Text), ("reportingInstance", 15, Text),
    ]);
    pub const EVENT_V1: Type = Object(&[
        ("metadata", 1, METADATA), ("eventTime", 2, Time), ("series", 3, SERIES), ("reportingController", 4, Text),
        ("reportingInstance", 5, Text), ("action", 6, Text), ("reason", 7, Text), ("regarding", 8, REFERENCE),
        ("related", 9, REFERENCE), ("note", 10, Text), ("type", 11, Text), ("deprecatedSource", 12, SOURCE),
        ("deprecatedFirstTimestamp", 13, Time), ("deprecatedLastTimestamp", 14, Time), ("deprecatedCount", 15, Number),
    ]);
}

pub use types::{EVENT, EVENT_V1, LEASE};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    Json,
    Protobuf,
    Patch,
}

fn owner() -> Value {
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": "a", "uid": "1" })
}

fn texts() -> Vec<String> {
    let words = ["", "0", "7", "a-", "..", "A b", "a%", "a.b/c", "a/", "a/b/c", "Event", "orphan", "\0é", CUT, HALF];
    let at_limits = [63, 128, 253, 1024].into_iter().flat_map(|length| ["a".repeat(length), "a".repeat(length + 1)]);
    let cut_at_limits = [126, 1022].map(|length| "a".repeat(length) + CUT);
    words.map(String::from).into_iter().chain(at_limits).chain(cut_at_limits).collect()
}

/// In protobuf a time is its seconds and its nanoseconds.
#[rustfmt::skip]
fn times(form: Form) -> Value {
    if form == Form::Protobuf {
        return json!([[0, 0], [-1, 1999], [5, -1000], [5, 2_000_000_000], [253_402_300_799_i64, 0]]);
    }
    let times = [
        "2026-01-02T03:04:05#Z", "2026-01-02T3:04:05#-24:00", "1969-12-31T23:59:59#Z", "9999-12-31T23:59:59#Z",
        "2026-01-02 03:04:05#Z", "2026-01-02T03:04:05#z", "2026-01-02T23:59:60#Z", "2026-02-30T03:04:05#Z",
        "2026-01-02T03:04:05#+02", "2026-01-02T03:04:05#Z[UTC]", "20260102T030405#Z", "2026-01-02T03:04:05#",
    ];
    let fractions = ["2026-01-02T03:04:05,000006Z", "2026-01-02T03:04:05.1234567891Z", "2026-01-02T03:04Z", ""];
    let times = times.iter().flat_map(|time| ["", ".000006"].map(|fraction| time.replace('#', fraction)));
    times.chain(fractions.map(String::from)).collect()
}

/// The values to try for a field. Those for an object differ from `base` in one field.
fn values(r#type: Type, base: &Value, form: Form) -> Vec<Value> {
    let items = |list: Value| list.as_array().unwrap().clone();
    let mut values = match r#type {
        Text => texts().into_iter().map(Value::from).collect(),
        Number => items(json!([-1, 0, 1, 2, i32::MAX, 1_i64 << 31])),
        Flag => items(json!([true, false])),
        Time => items(times(form)),
        Map => texts().into_iter().flat_map(|text| [json!({ &text: "a" }), json!({ "a": text })]).collect(),
        List(Text) => {
            let pairs = items(json!([["orphan", "foregroundDeletion"], ["a.b/c", "a.b/c"]]));
            values(Text, base, form).into_iter().map(|item| json!([item])).chain(pairs).collect()
        }
        List(Object([])) => Vec::new(),
        List(item) => {
            let controller =
                |uid| json!({ "apiVersion": "v1", "kind": "Pod", "name": "a", "uid": uid, "controller": true });
            let pairs = items(json!([
                [owner(), owner()],
                [controller("1"), controller("1")],
                [controller("1"), controller("2")]
            ]));
            values(*item, &owner(), form).into_iter().map(|item| json!([item])).chain(pairs).collect()
        }
        Object(fields) => {
            let changes = fields.iter().flat_map(|&(name, _, r#type)| {
                values(r#type, &base[name], form).into_iter().map(move |value| (name, value))
            });
            let changed = |(name, value): (&str, Value)| {
                let mut object = base.clone();
                object[name] = value;
                object
            };
            changes.map(changed).collect()
        }
    };
    if form != Form::Protobuf {
        values.extend(items(json!([null, [], {}, 1.5])));
    }
    values
}

fn replace(text: &[u8], mark: &str, with: &[u8]) -> Vec<u8> {
    match text.windows(mark.len()).position(|window| window == mark.as_bytes()) {
        Some(at) => [&text[..at], with, &replace(&text[at + mark.len()..], mark, with)].concat(),
        None => text.into(),
    }
}

fn with_cuts(text: &str) -> Vec<u8> {
    replace(text.as_bytes(), CUT, b"\xe2\x82")
}

fn encode_field(tag: u32, r#type: Type, value: &Value, out: &mut Vec<u8>) {
    let mut inner = Vec::new();
    match (r#type, value) {
        (_, Value::Null) => return,
        (Number, _) => return int64::encode(tag, &value.as_i64().unwrap(), out),
        (Flag, _) => return int64::encode(tag, &i64::from(value == true), out),
        (List(item), _) => return value.as_array().unwrap().iter().for_each(|it| encode_field(tag, *item, it, out)),
        (Map, _) => {
            const ENTRY: Type = Object(&[("key", 1, Text), ("value", 2, Text)]);
            let entries = value.as_object().unwrap().iter().map(|(key, value)| json!({ "key": key, "value": value }));
            return entries.for_each(|entry| encode_field(tag, ENTRY, &entry, out));
        }
        (Text, _) => inner = with_cuts(value.as_str().unwrap()),
        (Time, Value::String(_)) => encode_field(1, Number, &json!(1_767_323_045), &mut inner),
        (Time, _) => (0..2).for_each(|part| encode_field(part + 1, Number, &value[part as usize], &mut inner)),
        (Object(fields), _) => {
            fields.iter().for_each(|&(name, tag, r#type)| encode_field(tag, r#type, &value[name], &mut inner))
        }
    }
    bytes::encode(tag, &inner, out);
}

/// A body as client-go sends it.
pub fn protobuf(r#type: Type, object: &Value) -> Vec<u8> {
    let mut body = b"k8s\0".to_vec();
    encode_field(2, r#type, object, &mut body);
    body
}

/// Without what is empty, and what cannot be the same on two servers.
fn comparable(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(comparable).collect(),
        Value::Object(members) => {
            let members = members.iter().map(|(name, member)| (name, comparable(member)));
            members
                .filter(|(_, member)| !member.is_null() && *member != "" && *member != 0 && *member != json!({}))
                .collect()
        }
        _ => value.clone(),
    }
}

/// The object that was made, or the code of the refusal.
fn verdict(answer: Answer) -> Value {
    if !(200..300).contains(&answer.code) {
        return answer.code.into();
    }
    let mut object = answer.json();
    for name in ["uid", "resourceVersion", "creationTimestamp", "managedFields", "selfLink"] {
        object["metadata"][name] = Value::Null;
    }
    comparable(&object)
}

async fn write(api: &Api, path: &str, r#type: Type, form: Form, [base, object]: [&Value; 2]) -> Value {
    let json = replace(&with_cuts(&object.to_string()), HALF, br"\ud83d");
    // Local leases have too little room for them all.
    let query = if path == LEASES { "?dryRun=All" } else { "" };
    verdict(match form {
        Form::Json => api.send(Method::POST, &format!("{path}{query}"), "application/json", json).await,
        Form::Protobuf => api.send(Method::POST, &format!("{path}{query}"), PROTOBUF, protobuf(r#type, object)).await,
        Form::Patch => {
            api.post(path, base).await;
            let target = format!("{path}/{}{query}", base["metadata"]["name"].as_str().unwrap());
            api.send(Method::PATCH, &target, "application/merge-patch+json", json).await
        }
    })
}

/// Each case has a name of its own and, so that no two Events fold, a label of its own.
fn numbered(object: &Value, number: usize) -> Value {
    serde_json::from_str(&object.to_string().replace("$NUMBER", &format!("n{number}"))).unwrap()
}

/// One case in sixteen is tried, by default. `HOLDFAST_ALL_VALUES=1` tries them all.
#[tokio::test]
async fn any_value_in_any_field_is_taken_or_refused_as_the_apiserver_does() {
    let rules = [writer_rules(), vec![rule("coordination.k8s.io", "leases", "*")]].concat();
    let world = World::with(&access(&rules), &[]).await;
    let edge = world.connect(world.setup("a").await.with_flags(&["--local-lease", "default/*"])).await;
    edge.api.get(LEASES).await.ok();
    write_in_both_groups(&edge.api).await;
    edge.cut().await;

    let mut random = fastrand::Rng::with_seed(1);
    let tries_all = std::env::var_os("HOLDFAST_ALL_VALUES").is_some();
    let mut differences = Vec::new();
    let mut number = 0;
    let mut timed = event("", "jam", 0);
    for (name, text) in [
        ("eventTime", "2026-01-02T03:04:05.000006Z"),
        ("action", "a"),
        ("reportingComponent", "a"),
        ("reportingInstance", "a"),
    ] {
        timed[name] = text.into();
    }
    let kinds = [
        (LEASES, LEASE, json!({ "spec": { "holderIdentity": "a" } })),
        (CORE, EVENT, event("", "jam", 0)),
        (CORE, EVENT, timed),
        (V1, EVENT_V1, event_v1("", "sold", 0)),
    ];
    for (path, r#type, mut base) in kinds {
        base["metadata"] = json!({ "name": "$NUMBER", "labels": { "case": "$NUMBER" } });
        for form in [Form::Json, Form::Protobuf, Form::Patch] {
            for object in values(r#type, &base, form) {
                if !(tries_all || random.u8(..16) == 0) {
                    continue;
                }
                number += 1;
                let of_case = if path == LEASES && form == Form::Patch { 0 } else { number };
                let objects = [&numbered(&base, of_case), &numbered(&object, of_case)];
                let (expected, found) = tokio::join!(
                    write(&world.admin, path, r#type, form, objects),
                    write(&edge.api, path, r#type, form, objects)
                );
                // A name that is tried again may be taken on one side only: the queue forgets its oldest Events.
                let is_name_taken = object["metadata"]["name"] != "$NUMBER" && (expected == 409 || found == 409);
                if expected != found && !is_name_taken {
                    let [expected, found] = [expected, found].map(|it| it.to_string().replace(&"a".repeat(60), ""));
                    let object = object.to_string().replace(&"a".repeat(60), "");
                    differences.push(format!("{form:?} {path} {object}\napiserver: {expected}\nedge:      {found}"));
                }
            }
        }
    }
    assert!(differences.is_empty(), "{} of {number} differ:\n{}", differences.len(), differences.join("\n\n"));
}
