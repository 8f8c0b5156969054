//! The few kinds that the edge reads as types, since it answers for them itself. Each is a protobuf message with the
//! tags of Kubernetes, and JSON with its names.

mod event;
mod lease;
mod meta;
pub mod patch;
mod time;

use holdfast_proto::api::status::Status;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::event::{Event, EventV1};
pub use self::lease::Lease;
pub use self::meta::{DeleteOptions, Metadata, Preconditions};
pub use self::time::Time;

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
/// In these an empty value is not the same as none.
const EMPTY_COUNTS: [&str; 4] = ["annotations", "deletionGracePeriodSeconds", "labels", "spec"];

pub trait Kind: Message + Default + Serialize + DeserializeOwned {
    const API_VERSION: &str;
    const KIND: &str;
}

/// What follows the magic number of a protobuf body.
#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = "1")]
    type_meta: TypeMeta,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

pub struct Decoded<T> {
    pub object: T,
    /// The paths of the fields that its kind does not have.
    pub unknown: Vec<String>,
}

pub fn media_type(content_type: &str) -> &str {
    content_type.split(';').next().unwrap_or_default().trim()
}

pub fn unsupported(content_type: &str, accepted: &str) -> Status {
    let message = format!("this edge cannot read a body of the type {content_type:.100?}; send {accepted}");
    Status::new(415, "UnsupportedMediaType", message)
}

fn unreadable<T: Kind>(why: impl std::fmt::Display) -> Status {
    Status::bad_request(format!("the body cannot be handled as a {}: {:.300}", T::KIND, why.to_string()))
}

/// For a look at a part of a body, in either encoding. Its kind is not checked.
pub fn peek<T: Message + Default + DeserializeOwned>(body: &[u8]) -> Option<T> {
    match body.strip_prefix(MAGIC) {
        Some(envelope) => T::decode(&Envelope::decode(envelope).ok()?.raw[..]).ok(),
        None => serde_json::from_slice(body).ok(),
    }
}

/// A body in JSON, or in protobuf as client-go sends it.
pub fn decode<T: Kind>(content_type: &str, body: &[u8]) -> Result<Decoded<T>, Status> {
    match media_type(content_type) {
        "" | "application/json" => from_value(serde_json::from_slice(body).map_err(unreadable::<T>)?),
        PROTOBUF => {
            let envelope = body.strip_prefix(MAGIC).ok_or_else(|| unreadable::<T>("it lacks the magic number"))?;
            let Envelope { type_meta, raw } = Envelope::decode(envelope).map_err(unreadable::<T>)?;
            // By way of JSON, so that both encodings give the same object.
            let object = T::decode(&raw[..]).map_err(unreadable::<T>)?;
            let mut value = serde_json::to_value(object).map_err(unreadable::<T>)?;
            (value["apiVersion"], value["kind"]) = (type_meta.api_version.into(), type_meta.kind.into());
            from_value(value)
        }
        _ => Err(unsupported(content_type, "JSON or protobuf")),
    }
}

/// `managedFields` are left out.
pub fn from_value<T: Kind>(mut value: Value) -> Result<Decoded<T>, Status> {
    // To Go, null is the empty value.
    for name in ["/metadata/labels", "/metadata/annotations"] {
        let texts = value.pointer_mut(name).and_then(Value::as_object_mut);
        texts.into_iter().flat_map(|it| it.values_mut()).filter(|it| it.is_null()).for_each(|it| *it = "".into());
    }
    prune(&mut value, Empty::Counts);
    let members = value.as_object_mut().ok_or_else(|| unreadable::<T>("it is no object"))?;
    for (name, ours) in [("apiVersion", T::API_VERSION), ("kind", T::KIND)] {
        if let Some(theirs) = members.remove(name).filter(|it| *it != ours && *it != "" && !ours.is_empty()) {
            return Err(unreadable::<T>(format_args!("its {name} is {theirs}")));
        }
    }
    if let Some(metadata) = members.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|name, _| !["managedFields", "selfLink"].contains(&name.as_str()));
    }
    let mut unknown = Vec::new();
    let object = serde_ignored::deserialize(value, |path| unknown.push(path.to_string().replace(".?", "")));
    Ok(Decoded { object: object.map_err(unreadable::<T>)?, unknown })
}

/// Without what is empty, and without its kind.
pub fn to_value<T: Kind>(object: &T) -> Value {
    let mut value = serde_json::to_value(object).unwrap_or_default();
    prune(&mut value, Empty::IsNone);
    value
}

/// `value` is an object with some member. Its kind comes first, as the apiserver writes it.
pub fn to_json<T: Kind>(value: &Value) -> Vec<u8> {
    let members = value.to_string();
    format!(r#"{{"kind":"{}","apiVersion":"{}",{}"#, T::KIND, T::API_VERSION, &members[1..]).into()
}

#[derive(Clone, Copy, PartialEq)]
enum Empty {
    Counts,
    IsNone,
}

fn prune(value: &mut Value, empty: Empty) {
    let is_empty = |value: &Value| {
        *value == "" || *value == 0 || value.as_array().is_some_and(Vec::is_empty) || *value == serde_json::json!({})
    };
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| prune(item, empty)),
        Value::Object(members) => members.retain(|name, member| {
            let counts = empty == Empty::Counts || EMPTY_COUNTS.contains(&name.as_str());
            prune(member, if counts { Empty::Counts } else { Empty::IsNone });
            let is_map = empty == Empty::IsNone && ["annotations", "labels"].contains(&name.as_str());
            !member.is_null() && ((counts && !is_map) || !is_empty(member))
        }),
        _ => {}
    }
}

#[cfg(test)]
pub fn envelop(raw: Vec<u8>) -> Vec<u8> {
    [MAGIC, &Envelope { type_meta: TypeMeta::default(), raw }.encode_to_vec()].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn both_encodings_give_the_same_and_an_empty_holder_is_not_none() {
        let metadata = json!({ "name": "a", "labels": { "b": "" }, "creationTimestamp": "2026-01-02T03:04:05Z" });
        let spec = json!({ "holderIdentity": "", "leaseTransitions": 0, "renewTime": "2026-01-02T03:04:05.000006Z" });
        let mut sent = json!({ "metadata": metadata, "spec": spec });
        let expected = sent.clone();
        (sent["spec"]["odd"], sent["spec"]["acquireTime"]) = (1.into(), Value::Null);
        let Decoded { object, unknown } = from_value::<Lease>(sent).unwrap();
        assert_eq!((to_value(&object), unknown), (expected, vec!["spec.odd".into()]));
        assert_eq!(decode::<Lease>(PROTOBUF, &envelop(object.encode_to_vec())).unwrap().object, object);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..ProptestConfig::default() })]

        #[test]
        fn whatever_is_read_can_be_written_and_read_again(
            field in prop::sample::select(vec![0x0a_u8, 0x12, 0x32, 0x52, 0x5a]),
            inner in prop::collection::vec(prop::sample::select(vec![0_u8, 1, 2, 8, 0x0a, 0x10, 0x1a, 0x42, 0xff]), 0..14),
        ) {
            let body = envelop([vec![field, inner.len() as u8], inner].concat());
            if let Ok(Decoded { object, .. }) = decode::<Lease>(PROTOBUF, &body) {
                prop_assert_eq!(&decode::<Lease>("", &to_json::<Lease>(&to_value(&object))).unwrap().object, &object);
            }
            if let Ok(Decoded { object, .. }) = decode::<Event>(PROTOBUF, &body) {
                prop_assert_eq!(Event::from(EventV1::from(object.clone())), object);
            }
        }
    }
}
