//! The Events that wait for the link, the oldest first: how repeats fold, and what makes room. It has no disk and no clock.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use prost::Message;
use xxhash_rust::xxh3::xxh3_128;

use super::group::{Group, MAX_EVENT};
use super::write::EventPatch;
use crate::local::kept::Book;
use crate::objects::{Event, Metadata};
use crate::store::ledger::Entry;

/// The keys of the entries. The first is followed by a serial number, and the second by a writer. This is a file format.
const EVENT: &str = "event/";
const TOKEN: &str = "token/";
const LOSSES: &str = "losses";

const MAX_EVENTS: usize = 4096;
const MAX_BYTES: usize = 2 << 20;
const MAX_ALIASES: usize = 4;

/// This is a file format.
#[derive(Clone, PartialEq, Message)]
pub struct Waiting {
    /// As `Caller::stored_name` gives it.
    #[prost(string, tag = "1")]
    pub writer: String,
    #[prost(enumeration = "Group", tag = "2")]
    pub group: i32,
    /// As its writer has it.
    #[prost(message, required, tag = "3")]
    pub event: Event,
    /// How many like it came under other names.
    #[prost(int32, tag = "4")]
    pub folded: i32,
    /// The last few of those names. A writer that counts for itself will patch its own.
    #[prost(string, repeated, tag = "5")]
    pub aliases: Vec<String>,
    /// The times of the last of those.
    #[prost(message, required, tag = "6")]
    pub last: Event,
    #[prost(string, tag = "7")]
    pub user_agent: String,
    /// The cluster may have an earlier copy.
    #[prost(bool, tag = "8")]
    pub is_patched: bool,
}

impl Waiting {
    /// With all that is folded into it, and without what only the cluster sets.
    pub fn whole(&self) -> Event {
        let mut event = self.event.clone();
        event.metadata.clear_system_fields();
        if self.folded > 0 {
            event.add_occurrences(self.folded, &self.last);
        }
        event
    }

    /// The same for all that say the same, and have one writer.
    fn likeness(&self) -> u128 {
        let Metadata { namespace, labels, annotations, .. } = self.event.metadata.clone();
        let mut event = Event {
            metadata: Metadata { namespace, labels, annotations, ..Metadata::default() },
            first_timestamp: None,
            last_timestamp: None,
            event_time: self.event.event_time.map(|_| Default::default()),
            count: 0,
            series: None,
            ..self.event.clone()
        };
        event.involved_object.resource_version.clear();
        xxh3_128(&Self { writer: self.writer.clone(), group: self.group, event, ..Self::default() }.encode_to_vec())
    }
}

/// How many Events will never arrive. This is a file format.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Losses {
    /// They have made room for newer ones.
    #[prost(uint64, tag = "1")]
    pub overflowed: u64,
    #[prost(uint64, tag = "2")]
    pub refused: u64,
}

/// An Event stays packed, beside what it is looked up by.
struct Slot {
    writer: String,
    namespace: String,
    /// Its own, and then its aliases.
    names: Vec<String>,
    likeness: u128,
    packed: Bytes,
}

/// Higher for an Event that was written later. An Event gets a new one with each repeat.
pub type Serial = u64;

#[derive(Default)]
pub struct Queue {
    slots: BTreeMap<Serial, Slot>,
    next: Serial,
    /// The last token of each writer that has one. The replica's may be lost before the link returns.
    tokens: BTreeMap<String, Bytes>,
    pub losses: Losses,
}

pub fn unpack(packed: &Bytes) -> Waiting {
    Waiting::decode(packed.clone()).unwrap_or_default()
}

impl Book for Queue {
    const FILE: &str = "local-events.db";
    const ROOM: usize = 5 << 20;

    fn enter(&mut self, Entry { key, value }: Entry) {
        let serial = key.strip_prefix(EVENT).and_then(|number| number.parse().ok());
        match (serial, key.strip_prefix(TOKEN), value) {
            (Some(serial), _, Some(packed)) => {
                let waiting = unpack(&packed);
                let (likeness, Waiting { writer, event, aliases, .. }) = (waiting.likeness(), waiting);
                let Metadata { namespace, name, .. } = event.metadata;
                let names = [name].into_iter().chain(aliases).collect();
                self.slots.insert(serial, Slot { writer, namespace, names, likeness, packed });
                self.next = self.next.max(serial + 1);
            }
            (Some(serial), _, None) => _ = self.slots.remove(&serial),
            (_, Some(writer), Some(token)) => _ = self.tokens.insert(writer.into(), token),
            (_, Some(writer), None) => _ = self.tokens.remove(writer),
            (_, _, losses) => self.losses = Losses::decode(losses.unwrap_or_default()).unwrap_or_default(),
        }
    }
}

/// What a write or a delivery does to the queue.
#[derive(Default)]
pub struct Change {
    removed: BTreeSet<Serial>,
    added: Vec<Waiting>,
    refused: u64,
}

impl Change {
    pub fn delivered(serial: Serial) -> Self {
        Self { removed: [serial].into(), ..Self::default() }
    }

    pub fn refused(serial: Serial) -> Self {
        Self { refused: 1, ..Self::delivered(serial) }
    }
}

impl Queue {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.slots.values().map(|slot| slot.packed.len()).sum()
    }

    pub fn token_of(&self, writer: &str) -> Option<&str> {
        str::from_utf8(self.tokens.get(writer)?).ok()
    }

    /// The oldest whose writer, in its namespace, `is_ready`.
    pub fn first(&self, mut is_ready: impl FnMut(&str, &str) -> bool) -> Option<(Serial, Waiting)> {
        let mut verdicts = BTreeMap::new();
        let first = self.slots.iter().find(|(_, Slot { writer, namespace, .. })| {
            *verdicts.entry((writer, namespace)).or_insert_with(|| is_ready(writer, namespace))
        });
        first.map(|(&serial, slot)| (serial, unpack(&slot.packed)))
    }

    /// For [`unpack`], the newest first.
    pub fn packed_in(&self, namespace: Option<&str>) -> Vec<Bytes> {
        let slots = self.slots.values().rev().filter(|slot| namespace.is_none_or(|it| it == slot.namespace));
        slots.map(|slot| slot.packed.clone()).collect()
    }

    /// The one that has this name, or has had an Event of this name folded into it.
    pub fn find(&self, namespace: &str, name: &str) -> Option<(Serial, Waiting)> {
        let has_it = |slot: &Slot| slot.namespace == namespace && slot.names.iter().any(|it| it == name);
        self.slots.iter().find(|(_, slot)| has_it(slot)).map(|(&serial, slot)| (serial, unpack(&slot.packed)))
    }

    pub fn create(&self, new: Waiting) -> Result<Change, Status> {
        let Metadata { namespace, name, .. } = &new.event.metadata;
        if self.find(namespace, name).is_some() {
            return Err(Status::already_exists(&new.group().resource(), name));
        }
        let likeness = new.likeness();
        let like = self.slots.iter().rfind(|(_, slot)| slot.likeness == likeness && new.event.occurrences() == 1);
        let Some((&serial, slot)) = like else { return Ok(Change { added: vec![new], ..Change::default() }) };
        let mut folded = unpack(&slot.packed);
        folded.folded = folded.folded.saturating_add(1);
        folded.last.event_time = folded.last.event_time.max(new.event.event_time);
        folded.last.last_timestamp = folded.last.last_timestamp.max(new.event.last_timestamp);
        folded.aliases.insert(0, name.clone());
        folded.aliases.truncate(MAX_ALIASES);
        Ok(Change { added: vec![folded], ..Change::delivered(serial) })
    }

    /// `base` is the Event with its name and namespace, and whole if it `is_known` without the queue. The change comes
    /// with the Event as its writer now has it.
    pub fn patch(&self, base: Waiting, is_known: bool, patch: &EventPatch) -> Result<(Change, Event), Status> {
        let (group, Metadata { namespace, name, .. }) = (base.group(), base.event.metadata.clone());
        let (mut change, mut patched) = match self.find(&namespace, &name) {
            Some((_, other)) if other.writer != base.writer => {
                return Err(Status::unavailable("that Event waits on this device, and only its writer can change it"));
            }
            Some((serial, own)) if own.event.metadata.name == name => (Change::delivered(serial), own),
            Some((serial, mut host)) => {
                // Its writer counts for itself, so it becomes an Event of its own again.
                let (last_timestamp, event_time) = (host.last.last_timestamp, host.last.event_time);
                let mut event =
                    Event { first_timestamp: last_timestamp, last_timestamp, event_time, ..host.event.clone() };
                (event.metadata.name, event.count, event.series) = (name.clone(), event.count.min(1), None);
                host.aliases.retain(|alias| *alias != name);
                host.folded -= 1;
                (Change { added: vec![host], ..Change::delivered(serial) }, Waiting { event, ..base })
            }
            None if is_known => (Change::default(), base),
            None => {
                // Events expire, so the recorders of client-go take this for a request to create it.
                let unknown =
                    || Status::about(&group.resource(), &name, 404, "NotFound", "is not on this device; create it");
                let event = patch.to_whole(group, &base.event).ok_or_else(unknown)??;
                let whole = Waiting { event: event.clone(), is_patched: true, ..base };
                return Ok((Change { added: vec![whole], ..Change::default() }, event));
            }
        };
        (patched.event, patched.is_patched) = (patch.apply(group, &patched.event)?, true);
        let event = patched.event.clone();
        change.added.push(patched);
        Ok((change, event))
    }

    /// The entries that make a change, and room for it. `token` is that of the writer of what it adds.
    pub fn entries(
        &self,
        Change { mut removed, added, refused }: Change,
        token: Option<&str>,
    ) -> Result<Vec<Entry>, Status> {
        // One that was repeated while it was on its way has a new serial number, and goes again.
        removed.retain(|serial| self.slots.contains_key(serial));
        let packed: Vec<_> = added.iter().map(Message::encode_to_vec).collect();
        if packed.iter().any(|it| it.len() > MAX_EVENT) {
            return Err(Status::too_large(format!("an Event that waits may have {MAX_EVENT} bytes")));
        }
        let mut losses = Losses { refused: self.losses.refused + refused.min(removed.len() as u64), ..self.losses };
        let mut bytes = packed.iter().map(Vec::len).sum::<usize>();
        let mut writers: BTreeSet<_> = added.iter().map(|it| &it.writer).collect();
        let others: Vec<_> = self.slots.iter().rev().filter(|(serial, _)| !removed.contains(serial)).collect();
        for (count, (&serial, slot)) in (packed.len() + 1..).zip(others) {
            bytes += slot.packed.len();
            if count > MAX_EVENTS || bytes > MAX_BYTES {
                removed.insert(serial);
                losses.overflowed += 1;
            } else {
                writers.insert(&slot.writer);
            }
        }

        let key = |serial: Serial| format!("{EVENT}{serial:012}");
        let mut entries: Vec<_> = removed.into_iter().map(|serial| Entry::remove(key(serial))).collect();
        entries.extend((self.next..).zip(packed).map(|(serial, packed)| Entry::set(key(serial), packed)));
        let unused = self.tokens.keys().filter(|writer| !writers.contains(writer));
        entries.extend(unused.map(|writer| Entry::remove(format!("{TOKEN}{writer}"))));
        if let (Some(token), Some(Waiting { writer, .. })) = (token, added.first())
            && self.token_of(writer) != Some(token)
        {
            entries.push(Entry::set(format!("{TOKEN}{writer}"), token.to_owned()));
        }
        entries.extend((losses != self.losses).then(|| Entry::set(LOSSES, losses.encode_to_vec())));
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::objects::patch::{Patch, STRATEGIC};

    fn waiting(name: usize, message: &str) -> Waiting {
        let metadata = Metadata { namespace: "default".into(), name: name.to_string(), ..Metadata::default() };
        let event = Event { metadata, message: message.into(), count: 1, ..Event::default() };
        Waiting { writer: "edge".into(), event, ..Waiting::default() }
    }

    fn make(queue: &mut Queue, change: Change) {
        queue.entries(change, Some("token")).unwrap().into_iter().for_each(|entry| queue.enter(entry));
    }

    #[test]
    fn the_oldest_make_room_and_a_token_goes_with_its_last_event() {
        let mut queue = Queue::default();
        for number in 0..100 {
            let change = queue.create(waiting(number, &format!("{number:30000}"))).unwrap();
            make(&mut queue, change);
        }
        let oldest = queue.first(|_, _| true).unwrap().1.event.metadata.name;
        assert!(queue.bytes() <= MAX_BYTES && queue.bytes() > MAX_BYTES - 31_000);
        assert_eq!((oldest, queue.len() as u64 + queue.losses.overflowed), (queue.losses.overflowed.to_string(), 100));
        while let Some((serial, _)) = queue.first(|_, _| true) {
            assert_eq!(queue.token_of("edge"), Some("token"));
            make(&mut queue, Change::refused(serial));
        }
        assert_eq!((queue.token_of("edge"), queue.losses.refused + queue.losses.overflowed), (None, 100));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..ProptestConfig::default() })]

        /// Each step is one occurrence, which a recorder writes as a new Event or as a repeat of its last like one.
        #[test]
        fn however_repeats_are_written_each_counts_once(steps in prop::collection::vec(("[abc]", any::<bool>()), 0..40)) {
            let (mut queue, mut recorded) = (Queue::default(), BTreeMap::<_, (usize, i32)>::new());
            for (number, (message, repeats)) in steps.iter().enumerate() {
                let change = match recorded.get_mut(message).filter(|_| *repeats) {
                    Some((name, count)) => {
                        *count += 1;
                        let patch = Patch::parse(STRATEGIC, json!({ "count": count }).to_string().into()).unwrap();
                        let patch = EventPatch { patch, field_validation: Default::default() };
                        queue.patch(waiting(*name, ""), false, &patch).unwrap().0
                    }
                    None => {
                        recorded.insert(message, (number, 1));
                        queue.create(waiting(number, message)).unwrap()
                    }
                };
                make(&mut queue, change);
            }
            for message in ["a", "b", "c"] {
                let events = queue.packed_in(None).into_iter().map(|it| unpack(&it).whole());
                let counts: Vec<_> = events.filter(|it| it.message == message.as_bytes()).map(|it| it.count as usize).collect();
                let mut written = steps.iter().filter(|step| step.0 == message);
                prop_assert_eq!(counts.iter().sum::<usize>(), written.clone().count());
                prop_assert!(counts.len() <= 1 || written.any(|step| step.1));
            }
        }
    }
}
