//! Who is who: the hub's CA, and the `EdgeNode`s with their join tokens and keys.

#![allow(clippy::duplicated_attributes, reason = "it takes the types of two printer columns for one attribute")]

pub(crate) mod ca;
#[cfg(test)]
mod crds;
pub mod edge_node;
pub(crate) mod fleet;
pub(crate) mod join;
pub(crate) mod key_replacement;
pub(crate) mod recovery;
pub(crate) mod reported;
pub(crate) mod tokens;
pub(crate) mod upgrade;
pub(crate) mod watch;

use holdfast_proto::images::Digest;

/// Whether an edge's text is the hash of a key, in the form that an `EdgeNode` stores.
fn is_key_hash(text: &str) -> bool {
    Digest::from_hex(text).is_some_and(|hash| hash.hex() == text)
}
