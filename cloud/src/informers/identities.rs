//! The names, UIDs and versions in a list of metadata. As protobuf it costs the apiserver a fraction of what JSON does.

use bytes::Bytes;
use holdfast_proto::api::object::{key, parse_version};
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::{Malformed, Version, malformed};
use prost::Message;

/// The media type of a list of metadata in protobuf.
pub const ACCEPT: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";
const MAGIC: &[u8] = b"k8s\0";

// These have the fields that matter here, under Kubernetes' numbers.

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
struct List {
    #[prost(message, required, tag = "1")]
    metadata: ListMeta,
    #[prost(message, repeated, tag = "2")]
    items: Vec<Item>,
}

#[derive(Message)]
struct ListMeta {
    #[prost(string, tag = "2")]
    resource_version: String,
    #[prost(string, tag = "3")]
    next: String,
}

#[derive(Message)]
struct Item {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMeta,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, tag = "6")]
    resource_version: String,
}

/// Adds a page's objects. Gives its version, and the token of the next page, which is empty after the last.
pub fn add_page(identities: &mut Digest, mut body: Bytes) -> Result<(Version, String), Malformed> {
    if !body.starts_with(MAGIC) {
        return Err(malformed!("a list is not in protobuf"));
    }
    let list = Envelope::decode(body.split_off(MAGIC.len())).and_then(|envelope| List::decode(envelope.raw));
    let List { metadata, items } = list.map_err(|error| malformed!("a list is garbled: {error}"))?;
    for Item { metadata } in items {
        let version = parse_version(&metadata.resource_version)?;
        identities.add_identity(&key(&metadata.namespace, &metadata.name), &metadata.uid, version);
    }
    Ok((parse_version(&metadata.resource_version)?, metadata.next))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_page_is_read_whole_or_not_at_all(objects in prop::collection::vec(("[a-z]{1,9}", 1..999_u64), 0..9), cut: usize) {
            let mut expected = Digest::default();
            let item = |(name, version): &(String, u64)| {
                expected.add_identity(&format!("shop/{name}"), "u", *version);
                let (name, resource_version) = (name.clone(), version.to_string());
                Item { metadata: ObjectMeta { name, namespace: "shop".into(), uid: "u".into(), resource_version } }
            };
            let metadata = ListMeta { resource_version: "1000".into(), next: "more".into() };
            let raw = List { metadata, items: objects.iter().map(item).collect() }.encode_to_vec().into();
            let body = Bytes::from([MAGIC, &Envelope { raw }.encode_to_vec()].concat());
            let mut read = Digest::default();
            prop_assert_eq!((add_page(&mut read, body.clone()).unwrap(), read), ((1000, "more".into()), expected));
            prop_assert!(add_page(&mut read, body.slice(..cut % body.len())).is_err());
        }
    }
}
