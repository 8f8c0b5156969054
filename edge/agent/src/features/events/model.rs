//! Runs the queue between recorders like those of client-go and a model of the cluster. Requests and replies are lost,
//! and the edge is killed, at any step. In the end the cluster's counts must add up to what has happened.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::{Value, json};

use super::group::Group;
use super::hints::Hint;
use super::queue::{Change, Queue, Waiting};
use super::write::EventPatch;
use crate::ledger::{Entry, LedgerState};
use crate::objects::Event;
use crate::objects::patch::{Patch, STRATEGIC};
use crate::outbox::Serial;

const NAMESPACE: &str = "default";
const WRITER: &str = "edge";
const MESSAGES: [&str; 2] = ["jam", "no paper"];

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    Down,
    LosesRequest,
    LosesReply,
}

enum Request {
    Create(Box<Event>),
    Patch(String, Value),
}

/// What the sender is doing.
enum Delivery {
    Creating(Serial, Waiting),
    Patching(Serial, Waiting, Value),
    Settling(Serial, Waiting),
}

struct World {
    random: fastrand::Rng,
    group: Group,
    /// How many times in ten something goes wrong.
    trouble: u8,
    /// A writer that never repeats an Event needs no right to patch one.
    may_patch: bool,
    cluster: BTreeMap<String, Event>,
    disk: BTreeMap<String, Bytes>,
    queue: Queue,
    recent: BTreeMap<String, Event>,
    delivery: Option<Delivery>,
}

fn patch_of(value: &Value) -> EventPatch {
    let patch = Patch::parse(STRATEGIC, value.to_string().into()).unwrap();
    EventPatch { patch, field_validation: Default::default() }
}

impl World {
    fn goes_wrong(&mut self) -> bool {
        self.random.u8(..10) < self.trouble
    }

    fn link(&mut self) -> Link {
        let faults = [Link::Down, Link::Down, Link::Down, Link::LosesRequest, Link::LosesReply];
        if self.goes_wrong() { self.random.choice(faults).unwrap() } else { Link::Up }
    }

    /// Perhaps kills the edge, which starts again from its disk.
    fn is_killed(&mut self) -> bool {
        if !self.goes_wrong() || self.random.u8(..4) > 0 {
            return false;
        }
        self.queue = Queue::default();
        self.disk.iter().for_each(|(key, value)| self.queue.enter(Entry::set(key, value.clone())));
        self.recent.clear();
        self.delivery = None;
        true
    }

    fn enter(&mut self, entry: Entry) {
        match &entry.value {
            Some(value) => self.disk.insert(entry.key.clone(), value.clone()),
            None => self.disk.remove(&entry.key),
        };
        self.queue.enter(entry);
    }

    fn make(&mut self, change: Change) {
        self.queue.entries(change, None).unwrap().into_iter().for_each(|entry| self.enter(entry));
    }

    fn hint(&mut self, hint: Hint, name: &str) {
        self.enter(self.queue.extra.note(hint, NAMESPACE, name).entry());
    }

    /// The code of the reply, if one comes.
    fn send(&mut self, link: Link, request: &Request) -> Option<u32> {
        let code = match request {
            _ if matches!(link, Link::Down | Link::LosesRequest) => return None,
            Request::Create(event) if self.cluster.contains_key(&event.metadata.name) => 409,
            Request::Create(event) => {
                self.cluster.insert(event.metadata.name.clone(), (**event).clone());
                201
            }
            Request::Patch(..) if !self.may_patch => 403,
            Request::Patch(name, patch) => match self.cluster.get_mut(name) {
                Some(event) => {
                    *event = patch_of(patch).apply(self.group, event).unwrap();
                    200
                }
                None => 404,
            },
        };
        (link == Link::Up).then_some(code)
    }

    /// The steps of `Events::write`. `None` if the edge is killed before it answers.
    fn write(&mut self, request: &Request) -> Option<u32> {
        let (name, is_counted_create) = match request {
            Request::Create(event) => (&event.metadata.name, event.occurrences() > 1),
            Request::Patch(name, _) => (name, false),
        };
        let link = self.link();
        let mut code = None;
        if link != Link::Down && !self.queue.must_take(Some(WRITER), NAMESPACE, name, is_counted_create) {
            if matches!(request, Request::Create(_)) {
                self.hint(Hint::Sent, name);
            }
            code = self.send(link, request);
            if self.is_killed() {
                return None;
            }
            if matches!(code, Some(200 | 201)) {
                self.recent.insert(name.clone(), self.cluster[name].clone());
            }
        }
        let code = code.unwrap_or_else(|| self.keep(name, request));
        (!self.is_killed()).then_some(code)
    }

    fn keep(&mut self, name: &str, request: &Request) -> u32 {
        let waiting = |event| Waiting { writer: WRITER.into(), group: self.group.into(), event, ..Waiting::default() };
        let change = match request {
            Request::Create(event) => self.queue.create(waiting((**event).clone())),
            Request::Patch(_, patch) => {
                let bare = Event { metadata: self.event(name, "", 1).metadata, ..Event::default() };
                let known = self.recent.get(name);
                let base = waiting(known.cloned().unwrap_or(bare));
                self.queue.patch(base, known.is_some(), &patch_of(patch)).map(|(change, _)| change)
            }
        };
        let code = change.map(|change| self.make(change)).map_or_else(|status| status.code, |()| 202);
        if code == 404 {
            self.hint(Hint::AskedFor, name);
        }
        code
    }

    /// One step of the sender.
    fn deliver(&mut self) {
        let link = self.link();
        self.delivery = match self.delivery.take() {
            None => self.queue.first(|_, _| link != Link::Down).map(|(serial, waiting)| {
                self.hint(Hint::Sent, &waiting.event.metadata.name);
                Delivery::Creating(serial, waiting)
            }),
            Some(Delivery::Creating(serial, waiting)) => {
                let code = self.send(link, &Request::Create(waiting.whole().into()));
                code.map(|code| match waiting.patch_for_earlier_copy().filter(|_| code == 409) {
                    Some(patch) => Delivery::Patching(serial, waiting, patch),
                    None => Delivery::Settling(serial, waiting),
                })
            }
            Some(Delivery::Patching(serial, waiting, patch)) => {
                let code = self.send(link, &Request::Patch(waiting.event.metadata.name.clone(), patch));
                code.map(|_| Delivery::Settling(serial, waiting))
            }
            Some(Delivery::Settling(serial, waiting)) => {
                self.recent.insert(waiting.event.metadata.name.clone(), waiting.event.clone());
                self.make(self.queue.arrive(serial, waiting.into_record()));
                None
            }
        };
        self.is_killed();
    }

    fn repeat(&self, count: i32) -> Value {
        match self.group {
            Group::Core => json!({ "count": count }),
            Group::Events => json!({ "series": { "count": count, "lastObservedTime": "2026-01-02T03:04:05.000006Z" } }),
        }
    }

    fn event(&self, name: &str, message: &str, count: i32) -> Event {
        let mut event = match self.group {
            Group::Core => json!({ "message": message }),
            Group::Events => json!({
                "note": message, "eventTime": "2026-01-02T03:04:05.000006Z", "type": "Normal", "reason": "a",
                "action": "a", "reportingController": "a", "reportingInstance": "a",
            }),
        };
        event["metadata"] = json!({ "namespace": NAMESPACE, "name": name });
        if count > 1 {
            json_patch::merge(&mut event, &self.repeat(count));
        }
        self.group.decode("", event.to_string().as_bytes()).unwrap().object
    }

    /// As a recorder does: it tries until it gets an answer, and creates an Event that a patch has not found.
    fn record(&mut self, name: &str, message: &str, count: i32) {
        let create = Request::Create(self.event(name, message, count).into());
        let patch = Request::Patch(name.into(), self.repeat(count));
        let mut request = if count > 1 { &patch } else { &create };
        loop {
            match self.write(request) {
                Some(404) => request = &create,
                Some(_) => return,
                None => {}
            }
            self.deliver();
        }
    }
}

fn run(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = World {
        group: random.choice(Group::BOTH).unwrap(),
        trouble: 0,
        may_patch: random.u8(..4) > 0,
        random: random.fork(),
        cluster: BTreeMap::new(),
        disk: BTreeMap::new(),
        queue: Queue::default(),
        recent: BTreeMap::new(),
        delivery: None,
    };
    // The name, the message and the count of each Event, as its recorder has them.
    let mut recorded: Vec<(String, &str, i32)> = Vec::new();
    for number in 0..random.usize(1..30) {
        world.trouble = random.choice([0, 5, 9, 10, 10]).unwrap();
        let place = random.usize(..=2 * recorded.len());
        let (name, message, count) = match recorded.get_mut(place).filter(|_| world.may_patch) {
            Some(repeated) => repeated,
            None => recorded.push_mut((format!("e{number}"), random.choice(MESSAGES).unwrap(), 0)),
        };
        *count += 1;
        world.record(name, message, *count);
        (0..random.usize(..4)).for_each(|_| world.deliver());
    }
    world.trouble = 0;
    while world.queue.len() > 0 {
        world.deliver();
    }
    for message in MESSAGES {
        let happened: i32 = recorded.iter().filter(|it| it.1 == message).map(|it| it.2).sum();
        let counted = world.cluster.values().filter(|it| it.message == message.as_bytes()).map(Event::occurrences);
        assert_eq!(counted.sum::<i32>(), happened, "with the seed {seed}");
    }
}

#[test]
fn counts_add_up_whatever_is_lost() {
    let seeds = std::env::var("HOLDFAST_SEEDS").map_or(500, |it| it.parse().unwrap());
    (0..seeds).for_each(run);
}
