//! The fuzz targets: each gives any bytes to one of our parsers, which must not panic. `run` fuzzes them, and the test
//! `corpus` replays their seeds.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use bytes::Bytes;
use holdfast_agent::objects::patch::{APPLY, Patch, STRATEGIC};
use holdfast_agent::objects::{self, DeleteOptions, Event, EventV1, Kind, Lease, PROTOBUF};
use holdfast_agent::pin::PinList;
use holdfast_proto::Malformed;
use holdfast_proto::api::fields::FieldSelector;
use holdfast_proto::api::labels::LabelSelector;
use holdfast_proto::sync::delta;
use holdfast_proto::sync::transfer::{self, Peer, Reassembler, Received};
use holdfast_proto::wire::{Body, Frame};
use prost::Message;
use serde_json::json;

/// Says whether the parser has taken the input.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 6] = [
    ("chunks", chunks),
    ("bundles", bundles),
    ("selectors", selectors),
    ("pins", pins),
    ("protobuf", protobuf),
    ("patches", patches),
];

/// Cuts the input into WebSocket messages, each after a byte with its length.
fn messages(mut input: &[u8]) -> Vec<Bytes> {
    let mut messages = Vec::new();
    while let Some((&length, rest)) = input.split_first() {
        let message;
        (message, input) = rest.split_at(rest.len().min(length.into()));
        messages.push(Bytes::copy_from_slice(message));
    }
    messages
}

/// Gives the frames that the messages amount to.
fn receive(reassembler: &mut Reassembler, messages: Vec<Bytes>) -> Result<Vec<Frame>, Malformed> {
    let mut frames = Vec::new();
    for message in messages {
        match reassembler.receive(message)? {
            Received::Frame(Frame { body: Some(Body::Bundled(packed)), .. }) => {
                frames.extend(reassembler.unbundle(&packed)?);
            }
            Received::Frame(frame) | Received::Chunk(Some(frame)) => frames.push(frame),
            Received::Chunk(None) | Received::Ack(_) => {}
        }
    }
    Ok(frames)
}

/// The same messages come on a second connection too, which has what the first has left unfinished.
fn chunks(input: &[u8]) -> bool {
    let is_taken_from = |peer| {
        let (mut first, mut second) = (Reassembler::new(peer), Reassembler::new(peer));
        let is_taken = receive(&mut first, messages(input)).is_ok();
        second.remnants = first.into_remnants();
        let _ = receive(&mut second, messages(input));
        is_taken
    };
    [Peer::Stranger, Peer::Edge, Peer::Cloud].map(is_taken_from).contains(&true)
}

/// Any content of a bundle is read or refused, and bundling changes no frame.
fn bundles(input: &[u8]) -> bool {
    let _ = Reassembler::new(Peer::Edge).unbundle(&delta::encode(&[], input));
    let frames = messages(input).into_iter().filter_map(|message| Frame::decode(message).ok());
    let sent: Vec<_> = frames.map(|frame| transfer::encode(&frame)).collect();
    let Ok(expected) = receive(&mut Reassembler::new(Peer::Cloud), sent.clone()) else { return false };
    assert_eq!(receive(&mut Reassembler::new(Peer::Cloud), transfer::bundle(sent)).unwrap(), expected);
    !expected.is_empty()
}

/// A selector crosses the link as text, and must be the same after that.
fn selectors(input: &[u8]) -> bool {
    fn check<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) -> bool {
        text.parse::<T>().map(|parsed| assert_eq!(parsed.to_string().parse::<T>().unwrap(), parsed)).is_ok()
    }
    let text = String::from_utf8_lossy(input);
    check::<LabelSelector>(&text) | check::<FieldSelector>(&text)
}

fn pins(input: &[u8]) -> bool {
    String::from_utf8_lossy(input).parse::<PinList>().is_ok()
}

/// A body that is taken must also be taken once the edge has written it again.
fn protobuf(input: &[u8]) -> bool {
    fn check<T: Kind>(input: &[u8]) -> bool {
        let Ok(decoded) = objects::decode::<T>(PROTOBUF, input) else { return false };
        objects::decode::<T>(PROTOBUF, &objects::to_protobuf(&decoded.object)).unwrap();
        true
    }
    check::<Lease>(input) | check::<Event>(input) | check::<EventV1>(input) | check::<DeleteOptions>(input)
}

/// The input is tried as each type of patch, on a Lease.
fn patches(input: &[u8]) -> bool {
    let apply = |content_type| {
        let owner = json!({ "apiVersion": "v1", "kind": "Pod", "name": "till", "uid": "1" });
        let metadata =
            json!({ "name": "lock", "labels": { "a": "1" }, "finalizers": ["a"], "ownerReferences": [owner] });
        let mut lease = json!({ "metadata": metadata, "spec": { "holderIdentity": "till" } });
        Patch::parse(content_type, Bytes::copy_from_slice(input))?.change(&mut lease, 64 << 10)?;
        objects::from_value::<Lease>(lease)
    };
    let types = ["application/json-patch+json", "application/merge-patch+json", STRATEGIC, APPLY];
    types.map(|content_type| apply(content_type).is_ok()).contains(&true)
}
