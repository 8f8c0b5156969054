//! Events in the outbox: how one is stored, and how repeats fold. It has no disk and no clock.
//!
//! A delivery sets an Event's count, and never adds to it, so it can be repeated. Each occurrence must therefore be in
//! the count of exactly one name: only an Event that was never sent is folded, and what was folded is remembered after
//! it has arrived, in case its writer patches it.

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use prost::Message;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::group::{Group, MAX_EVENT};
use super::hints::{Hint, Hints};
use super::validation::validate;
use super::write::EventPatch;
use crate::ledger::Entry;
use crate::objects::{Event, Metadata};
use crate::outbox::{self, Header, Item, Serial};

/// A recorder repeats only its newest like Event, so this is how many recorders one writer may have for the same news.
const MAX_ALIASES: usize = 32;

/// An Event in the queue, with those that are folded into it. This is a file format.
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
    /// Gives the Event with all that is folded into it, and without what only the cluster sets.
    pub fn whole(&self) -> Event {
        let mut event = self.event.clone();
        event.metadata.clear_system_fields();
        if self.folded > 0 {
            event.add_occurrences(self.folded, &self.last);
        }
        event
    }

    /// Gives what to send if its create gets 409. `None` if the cluster's copy is the same.
    pub fn patch_for_earlier_copy(&self) -> Option<Value> {
        let event = self.whole();
        (self.is_patched || event.occurrences() > 1).then(|| self.group().patch_to(&event))
    }

    /// Gives what is to be kept of it once it has arrived, which is nothing unless others are folded into it.
    pub fn into_record(self) -> Option<Self> {
        (self.folded > 0).then_some(Self { has_arrived: true, ..self })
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

/// What an Event is looked up by.
pub struct Index {
    /// Its own, and then its aliases.
    names: Vec<String>,
    likeness: u128,
}

impl Item for Waiting {
    const NOUN: &str = "an Event";
    const FILE: &str = "local-events.db";
    const KEY: &str = "event/";
    const ROOM: usize = 5 << 20;
    const MAX_COUNT: usize = 4096;
    const MAX_BYTES: usize = 2 << 20;
    const MAX_SIZE: usize = MAX_EVENT;

    type Index = Index;
    type Extra = Hints;

    fn header(&self) -> Header {
        let namespace = self.event.metadata.namespace.clone();
        Header { writer: self.writer.clone(), namespace, has_arrived: self.has_arrived }
    }

    fn index(&self) -> Index {
        let names = [&self.event.metadata.name].into_iter().chain(&self.aliases).cloned().collect();
        Index { names, likeness: self.likeness() }
    }

    fn enter_extra(hints: &mut Hints, entry: Entry) {
        hints.enter(entry);
    }
}

/// The outbox's queue of Events.
pub type Queue = outbox::Queue<Waiting>;
/// What a write or a delivery does to it.
pub type Change = outbox::Change<Waiting>;

/// Decodes one of [`Queue::packed_in`].
pub fn unpack(packed: &Bytes) -> Waiting {
    Waiting::decode(packed.clone()).unwrap_or_default()
}

impl Queue {
    /// Gives the Events that wait in a namespace or in all, the newest first.
    pub fn packed_in(&self, namespace: Option<&str>) -> Vec<Bytes> {
        let slots = self.waiting().rev().filter(|(_, slot)| namespace.is_none_or(|it| it == slot.header.namespace));
        slots.map(|(_, slot)| slot.packed.clone()).collect()
    }

    /// The one that has this name, or has had an Event of this name folded into it.
    fn find(&self, namespace: &str, name: &str) -> Option<(Serial, Waiting)> {
        let mut in_namespace = self.all().filter(|(_, slot)| slot.header.namespace == namespace);
        let (serial, slot) = in_namespace.find(|(_, slot)| slot.index.names.iter().any(|it| it == name))?;
        Some((serial, slot.unpack()))
    }

    /// Whether an Event has this name, or had it before it was folded. If so, [`Queue::must_take`] needs to know the
    /// writer.
    pub fn has_name(&self, namespace: &str, name: &str) -> bool {
        self.find(namespace, name).is_some()
    }

    /// Whether a write must go through the queue even if the link is up: it must not overtake its Event, or overwrite
    /// what is folded. `is_counted_create` says that it creates an Event which has happened more than once.
    pub fn must_take(&self, writer: Option<&str>, namespace: &str, name: &str, is_counted_create: bool) -> bool {
        match self.find(namespace, name) {
            Some((_, found)) => !found.has_arrived || Some(found.writer.as_str()) == writer,
            None => is_counted_create && self.extra.has(Hint::AskedFor, namespace, name),
        }
    }

    /// Gives the change that adds an Event, or folds it into a like one. A name that is taken gets 409.
    pub fn create(&self, new: Waiting) -> Result<Change, Status> {
        let Metadata { namespace, name, .. } = &new.event.metadata;
        if self.find(namespace, name).is_some() {
            return Err(Status::already_exists(&new.group().resource(), name));
        }
        Ok(self.fold(&new).unwrap_or_else(|| Change::new(None, vec![new])))
    }

    /// The Event that takes `new` in must be unsent too, since its writer may lack the right to patch it.
    fn fold(&self, new: &Waiting) -> Option<Change> {
        let was_sent = |name: &str| self.extra.has(Hint::Sent, &new.event.metadata.namespace, name);
        if new.event.occurrences() > 1 || was_sent(&new.event.metadata.name) {
            return None;
        }
        let likeness = new.likeness();
        let (serial, slot) = self.waiting().rfind(|(_, slot)| slot.index.likeness == likeness)?;
        let folded = slot.unpack().fold(&new.event);
        let can_fold = !was_sent(&folded.event.metadata.name) && folded.encoded_len() <= MAX_EVENT;
        can_fold.then(|| Change::new(Some(serial), vec![folded]))
    }

    /// Gives the change that patches an Event. `base` is the Event with its name and namespace, and whole if it
    /// `is_known` without the queue. The change comes with the Event as its writer now has it.
    pub fn patch(&self, base: Waiting, is_known: bool, patch: &EventPatch) -> Result<(Change, Event), Status> {
        let (group, Metadata { namespace, name, .. }) = (base.group(), base.event.metadata.clone());
        let found = self.find(&namespace, &name).map(|(serial, it)| (serial, Waiting { has_arrived: false, ..it }));
        let (mut change, mut patched) = match found {
            Some((_, other)) if other.writer != base.writer => {
                return Err(Status::unavailable("that Event waits on this device, and only its writer can change it"));
            }
            Some((serial, own)) if own.event.metadata.name == name => (Change::new(Some(serial), Vec::new()), own),
            Some((serial, mut host)) => {
                // Its writer counts for itself, so it becomes an Event of its own again.
                let event = host.unfold(&name);
                (Change::new(Some(serial), vec![host]), Waiting { event, ..base })
            }
            None if is_known => (Change::default(), base),
            None => {
                // Events expire, so the recorders of client-go take this for a request to create it.
                let unknown =
                    || Status::about(&group.resource(), &name, 404, "NotFound", "is not on this device; create it");
                let event = patch.to_whole(group, &base.event).ok_or_else(unknown)??;
                let whole = Waiting { event: event.clone(), is_patched: true, ..base };
                return Ok((Change::new(None, vec![whole]), event));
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
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::ledger::LedgerState;
    use crate::objects::patch::{Patch, STRATEGIC};

    const MAX_BYTES: usize = Waiting::MAX_BYTES;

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
            let change = queue.arrive(serial, first.into_record());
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
