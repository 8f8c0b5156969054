//! A replica's list of the connections that their `EdgeNode`s do not show yet. One write of it stands for thousands.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use holdfast_proto::sync::digest::hash;
use k8s_openapi::jiff::Timestamp;

/// The most connections in a list. As text they must fit into the 256 KiB that an object's annotations may take.
pub const MAX_ENTRIES: usize = 15_000;

/// The hash of an edge's name, and the Unix time at which it connected. Big-endian, so that entries sort by name.
type Entry = [u8; 12];

/// The times at which edges connected, by the hash of their names.
#[derive(Debug, Default, PartialEq)]
pub struct ConnectionList(Vec<Entry>);

impl ConnectionList {
    /// Makes a list of edges' names and the times at which they connected.
    pub fn of<'a>(connections: impl IntoIterator<Item = (&'a str, Timestamp)>) -> Self {
        let entry = |(name, time): (&str, Timestamp)| {
            let mut entry = Entry::default();
            entry[..8].copy_from_slice(&hash(name.as_bytes()).to_be_bytes());
            entry[8..].copy_from_slice(&(time.as_second() as u32).to_be_bytes());
            entry
        };
        Self::sorted(connections.into_iter().map(entry).collect())
    }

    fn sorted(mut entries: Vec<Entry>) -> Self {
        entries.sort_unstable();
        Self(entries)
    }

    /// Reads what `text` has written.
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self::sorted(BASE64_STANDARD.decode(text).ok()?.as_chunks().0.into()))
    }

    /// Gives the list in base64, for an annotation.
    pub fn text(&self) -> String {
        BASE64_STANDARD.encode(self.0.as_flattened())
    }

    /// Gives the time at which that edge connected, if it is on the list.
    pub fn connected_at(&self, name: &str) -> Option<Timestamp> {
        let wanted = hash(name.as_bytes()).to_be_bytes();
        let entry = self.0[self.0.binary_search_by(|entry| entry[..8].cmp(&wanted)).ok()?];
        Timestamp::from_second(u32::from_be_bytes(*entry.last_chunk()?).into()).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn it_has_what_was_put_in_and_no_more(edges in prop::collection::btree_map("[a-z]{1,8}", any::<u32>(), 0..50), other: String) {
            let time = |seconds: u32| Timestamp::from_second(seconds.into()).unwrap();
            let text = ConnectionList::of(edges.iter().map(|(name, &seconds)| (&**name, time(seconds)))).text();
            let connection_list = ConnectionList::parse(&text).unwrap();
            for name in edges.keys().chain([&other]) {
                prop_assert_eq!(connection_list.connected_at(name), edges.get(name).copied().map(time));
            }
            prop_assert!(ConnectionList::parse(&other).is_none_or(|connection_list| connection_list.connected_at("a").is_none()));
        }
    }
}
