//! The Events that wait for the link, the oldest first: how repeats fold, and what makes room. It has no disk and no clock.
//!
//! A delivery sets an Event's count, and never adds to it, so it can be repeated. Each occurrence must therefore be in
//! the count of exactly one name: only an Event that was never sent is folded, and what was folded is remembered after
//! it has arrived, in case its writer patches it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use prost::Message;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::group::{Group, MAX_EVENT};
use super::hints::{HINT, Hint, Hints};
use super::validation::validate;
use super::write::EventPatch;
use crate::ledger::{Entry, LedgerState};
use crate::objects::{Event, Metadata};

/// The keys of the entries. The first is followed by a serial number, and the second by a writer. This is a file format.
const EVENT: &str = "event/";
const TOKEN: &str = "token/";
const LOSSES: &str = "losses";

const MAX_EVENTS: usize = 4096;
const MAX_BYTES: usize = 2 << 20;
/// A recorder repeats only its newest like Event, so this is how many recorders one writer may have for the same news.
const MAX_ALIASES: usize = 32;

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
    /// It waits no more, and is kept only for what is folded into it.
    #[prost(bool, tag = "9")]
    pub has_arrived: bool,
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

    /// What to send if its create gets 409. `None` if the cluster's copy is the same.
    pub fn patch_for_earlier_copy(&self) -> Option<Value> {
        let event = self.whole();
        (self.is_patched || event.occurrences() > 1).then(|| self.group().patch_to(&event))
    }

    /// With one more occurrence, which is `like`.
    fn fold(mut self, like: &Event) -> Self {
        self.folded = self.folded.saturating_add(1);
        self.last.event_time = self.last.event_time.max(like.event_time);
        self.last.last_timestamp = self.last.last_timestamp.max(like.last_timestamp);
        self.aliases.insert(0, like.metadata.name.clone());
        self.aliases.truncate(MAX_ALIASES);
        self
    }

    /// Takes out the occurrence that came as `alias`, and gives it as an Event of its own.
    fn unfold(&mut self, alias: &str) -> Event {
        self.aliases.retain(|it| it != alias);
        self.folded -= 1;
        self.is_patched = true;
        let Event { last_timestamp, event_time, .. } = self.last;
        let mut event = Event { first_timestamp: last_timestamp, last_timestamp, event_time, ..self.event.clone() };
        event.metadata.clear_system_fields();
        event.metadata.name = alias.into();
        event.count = event.count.min(1);
        event.series = None;
        event
    }

    /// The same for all that say the same, and have one writer.
    fn likeness(&self) -> u128 {
        let Metadata { namespace, labels, annotations, owner_references, finalizers, .. } = self.event.metadata.clone();
        let mut event = Event {
            metadata: Metadata { namespace, labels, annotations, owner_references, finalizers, ..Metadata::default() },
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
    has_arrived: bool,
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
    pub hints: Hints,
    pub losses: Losses,
}

pub fn unpack(packed: &Bytes) -> Waiting {
    Waiting::decode(packed.clone()).unwrap_or_default()
}

impl LedgerState for Queue {
    const FILE: &str = "local-events.db";
    const ROOM: usize = 5 << 20;

    fn enter(&mut self, Entry { key, value }: Entry) {
        if let Some(place) = key.strip_prefix(HINT) {
            return self.hints.enter(place, value);
        }
        let serial = key.strip_prefix(EVENT).and_then(|number| number.parse().ok());
        match (serial, key.strip_prefix(TOKEN), value) {
            (Some(serial), _, Some(packed)) => {
                let waiting = unpack(&packed);
                let (likeness, Waiting { writer, event, aliases, has_arrived, .. }) = (waiting.likeness(), waiting);
                let Metadata { namespace, name, .. } = event.metadata;
                let names = [name].into_iter().chain(aliases).collect();
                self.slots.insert(serial, Slot { writer, namespace, names, likeness, has_arrived, packed });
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
    fn remove(serial: Serial) -> Self {
        Self { removed: [serial].into(), ..Self::default() }
    }

    pub fn refused(serial: Serial) -> Self {
        Self { refused: 1, ..Self::remove(serial) }
    }
}

impl Queue {
    fn waiting(&self) -> impl DoubleEndedIterator<Item = (&Serial, &Slot)> {
        self.slots.iter().filter(|(_, slot)| !slot.has_arrived)
    }

    pub fn len(&self) -> usize {
        self.waiting().count()
    }

    pub fn bytes(&self) -> usize {
        self.waiting().map(|(_, slot)| slot.packed.len()).sum()
    }

    /// False once the Event has been repeated, or has made room.
    pub fn has(&self, serial: Serial) -> bool {
        self.slots.contains_key(&serial)
    }

    pub fn token_of(&self, writer: &str) -> Option<&str> {
        str::from_utf8(self.tokens.get(writer)?).ok()
    }

    /// The oldest whose writer, in its namespace, `is_ready`.
    pub fn first(&self, mut is_ready: impl FnMut(&str, &str) -> bool) -> Option<(Serial, Waiting)> {
        let mut verdicts = BTreeMap::new();
        let first = self.waiting().find(|(_, Slot { writer, namespace, .. })| {
            *verdicts.entry((writer, namespace)).or_insert_with(|| is_ready(writer, namespace))
        });
        first.map(|(&serial, slot)| (serial, unpack(&slot.packed)))
    }

    /// For [`unpack`], the newest first.
    pub fn packed_in(&self, namespace: Option<&str>) -> Vec<Bytes> {
        let slots =
            self.waiting().rev().map(|(_, slot)| slot).filter(|slot| namespace.is_none_or(|it| it == slot.namespace));
        slots.map(|slot| slot.packed.clone()).collect()
    }

    /// The one that has this name, or has had an Event of this name folded into it.
    fn find(&self, namespace: &str, name: &str) -> Option<(Serial, Waiting)> {
        let has_it = |slot: &Slot| slot.namespace == namespace && slot.names.iter().any(|it| it == name);
        self.slots.iter().find(|(_, slot)| has_it(slot)).map(|(&serial, slot)| (serial, unpack(&slot.packed)))
    }

    /// If so, [`Queue::must_take`] needs to know the writer.
    pub fn has_name(&self, namespace: &str, name: &str) -> bool {
        self.find(namespace, name).is_some()
    }

    /// Whether a write must go through the queue even if the link is up: it must not overtake its Event, or overwrite
    /// what is folded. `is_counted_create` says that it creates an Event which has happened more than once.
    pub fn must_take(&self, writer: Option<&str>, namespace: &str, name: &str, is_counted_create: bool) -> bool {
        match self.find(namespace, name) {
            Some((_, found)) => !found.has_arrived || Some(found.writer.as_str()) == writer,
            None => is_counted_create && self.hints.has(Hint::AskedFor, namespace, name),
        }
    }

    pub fn create(&self, new: Waiting) -> Result<Change, Status> {
        let Metadata { namespace, name, .. } = &new.event.metadata;
        if self.find(namespace, name).is_some() {
            return Err(Status::already_exists(&new.group().resource(), name));
        }
        Ok(self.fold(&new).unwrap_or_else(|| Change { added: vec![new], ..Change::default() }))
    }

    /// The Event that takes `new` in must be unsent too, since its writer may lack the right to patch it.
    fn fold(&self, new: &Waiting) -> Option<Change> {
        let was_sent = |name: &str| self.hints.has(Hint::Sent, &new.event.metadata.namespace, name);
        if new.event.occurrences() > 1 || was_sent(&new.event.metadata.name) {
            return None;
        }
        let likeness = new.likeness();
        let (&serial, slot) = self.waiting().rfind(|(_, slot)| slot.likeness == likeness)?;
        let folded = unpack(&slot.packed).fold(&new.event);
        let can_fold = !was_sent(&folded.event.metadata.name) && folded.encoded_len() <= MAX_EVENT;
        can_fold.then(|| Change { added: vec![folded], ..Change::remove(serial) })
    }

    /// The cluster has taken `waiting`, which had this serial number. Its record takes no room from those that wait.
    pub fn arrive(&self, serial: Serial, waiting: Waiting) -> Change {
        let is_kept = self.has(serial) && waiting.folded > 0;
        let kept = is_kept.then_some(Waiting { has_arrived: true, ..waiting });
        let others = self.waiting().filter(|(other, _)| **other != serial);
        let room = MAX_BYTES.saturating_sub(others.map(|(_, slot)| slot.packed.len()).sum()).min(MAX_EVENT);
        Change { added: kept.into_iter().filter(|it| it.encoded_len() <= room).collect(), ..Change::remove(serial) }
    }

    /// For when the cluster has let them expire.
    pub fn forget_arrived(&self) -> Change {
        let arrived = self.slots.iter().filter(|(_, slot)| slot.has_arrived);
        Change { removed: arrived.map(|(&serial, _)| serial).collect(), ..Change::default() }
    }

    /// `base` is the Event with its name and namespace, and whole if it `is_known` without the queue. The change comes
    /// with the Event as its writer now has it.
    pub fn patch(&self, base: Waiting, is_known: bool, patch: &EventPatch) -> Result<(Change, Event), Status> {
        let (group, Metadata { namespace, name, .. }) = (base.group(), base.event.metadata.clone());
        let found = self.find(&namespace, &name).map(|(serial, it)| (serial, Waiting { has_arrived: false, ..it }));
        let (mut change, mut patched) = match found {
            Some((_, other)) if other.writer != base.writer => {
                return Err(Status::unavailable("that Event waits on this device, and only its writer can change it"));
            }
            Some((serial, own)) if own.event.metadata.name == name => (Change::remove(serial), own),
            Some((serial, mut host)) => {
                // Its writer counts for itself, so it becomes an Event of its own again.
                let event = host.unfold(&name);
                (Change { added: vec![host], ..Change::remove(serial) }, Waiting { event, ..base })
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
        if validate(patched.group(), &patched.event, None).is_err() {
            // It was written through both groups, and the core group takes all that the other does.
            patched.set_group(Group::Core);
        }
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
        let mut writers: BTreeSet<_> = added.iter().filter(|it| !it.has_arrived).map(|it| &it.writer).collect();
        let mut others: Vec<_> = self.slots.iter().rev().filter(|(serial, _)| !removed.contains(serial)).collect();
        // Those that have arrived get only the room that is left.
        others.sort_by_key(|(_, slot)| slot.has_arrived);
        for (count, (&serial, slot)) in (packed.len() + 1..).zip(others) {
            bytes += slot.packed.len();
            if count > MAX_EVENTS || bytes > MAX_BYTES {
                removed.insert(serial);
                losses.overflowed += u64::from(!slot.has_arrived);
            } else if !slot.has_arrived {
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

    #[test]
    fn the_record_of_one_that_has_arrived_is_kept_only_if_it_fits() {
        for (spare, is_kept) in [(0, false), (2, true)] {
            let mut queue = Queue::default();
            let add = |queue: &mut Queue, new| {
                let change = queue.create(new).unwrap();
                make(queue, change);
            };
            add(&mut queue, waiting(0, "folded"));
            add(&mut queue, waiting(1, "folded"));
            let filler = |name: usize, size: usize| waiting(name, &format!("{name:size$}"));
            while MAX_BYTES - queue.bytes() > 60_000 {
                let name = 1 + queue.len();
                add(&mut queue, filler(name, 30_000));
            }
            let overhead = filler(100, 30_000).encoded_len() - 30_000;
            let rest = MAX_BYTES - queue.bytes() - overhead - spare;
            add(&mut queue, filler(100, rest));
            assert_eq!(queue.bytes(), MAX_BYTES - spare);

            let others = queue.len() - 1;
            let (serial, first) = queue.first(|_, _| true).unwrap();
            let change = queue.arrive(serial, first);
            make(&mut queue, change);
            assert_eq!((queue.len(), queue.losses.overflowed), (others, 0));
            assert_eq!(queue.has_name("default", "1"), is_kept);
        }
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
