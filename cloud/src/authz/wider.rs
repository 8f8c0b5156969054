//! Reviews that answer for many: those of a wider scope, and those of the group that all edges are in.
//!
//! Rules only add rights. So a yes holds for all that such a review includes, and a no says nothing about those.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use holdfast_proto::api::scope::{Scope, is_segment};
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::Verb;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::review::Attributes;
use crate::apiserver::Actor;
use crate::coalescer::Coalescer;

/// A review is made once this many would have had a use for it. After each no it takes twice as many.
const FIRST_QUORUM: u32 = 8;
const LAST_QUORUM: u32 = 1024;
const MAX_QUESTIONS: usize = 8192;
/// Longer than any time between two checks of access.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(900);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A random name that no rule has. So what holds for it holds for any name, be it of an object or of an edge.
pub static ANY_NAME: LazyLock<String> = LazyLock::new(|| format!("holdfast-any-{:016x}", fastrand::u64(..)));

/// Gives the reviews of which a yes includes the read, the widest first.
pub fn including(scope: &Scope, verb: Verb) -> impl Iterator<Item = Attributes> {
    // A rule can name the empty name, so a review without one does not include those with one.
    let name = scope.name().filter(|name| is_segment(name));
    let any_name = name.map_or("", |_| &ANY_NAME);
    let namespace = scope.namespace.as_deref();
    let places =
        [Some(("", any_name)), namespace.map(|it| (it, any_name)), name.map(|it| (namespace.unwrap_or(""), it))];
    places.into_iter().flatten().map(move |(namespace, name)| Attributes::elsewhere(scope, verb, namespace, name))
}

/// One review of one caller.
pub struct Question {
    pub coalescer: Coalescer<bool>,
    demand: Mutex<Demand>,
}

struct Demand {
    /// Since the last no.
    askers: u32,
    quorum: u32,
    last_asked: Instant,
}

impl Question {
    /// Counts one more asker, and says whether the review is worth making.
    fn is_worth_asking(&self, now: Instant) -> bool {
        let mut demand = self.demand.lock();
        (demand.askers, demand.last_asked) = (demand.askers.saturating_add(1), now);
        demand.askers >= demand.quorum
    }

    /// Notes a no, after which it takes more askers before the review is made again.
    pub fn note_denial(&self) {
        let mut demand = self.demand.lock();
        (demand.askers, demand.quorum) = (0, LAST_QUORUM.min(2 * demand.quorum));
    }
}

#[derive(Default)]
struct Table {
    questions: HashMap<[u8; 32], Arc<Question>>,
    swept: Option<Instant>,
}

/// The reviews that could answer for many, each with the demand for it.
#[derive(Default)]
pub struct Questions(Mutex<Table>);

impl Questions {
    /// Counts one more asker of a review, and gives its question. `None` while it would cost more than it saves.
    pub fn worth_asking(&self, actor: &Actor, attributes: &Attributes, now: Instant) -> Option<Arc<Question>> {
        let caller = match actor {
            Actor::Bearer(token) => token.as_bytes(),
            Actor::Kubelet(_) => b"kubelet",
            _ => b"edge",
        };
        let question = self.0.lock().find(sha256(&[caller, b"\n", attributes.0.as_bytes()].concat()), now)?;
        question.is_worth_asking(now).then_some(question)
    }
}

impl Table {
    fn find(&mut self, key: [u8; 32], now: Instant) -> Option<Arc<Question>> {
        if self.questions.len() >= MAX_QUESTIONS && !self.questions.contains_key(&key) {
            self.sweep(now);
            (self.questions.len() < MAX_QUESTIONS).then_some(())?;
        }
        let demand = || Demand { askers: 0, quorum: FIRST_QUORUM, last_asked: now }.into();
        let question = || Question { coalescer: Coalescer::default(), demand: demand() }.into();
        Some(self.questions.entry(key).or_insert_with(question).clone())
    }

    fn sweep(&mut self, now: Instant) {
        if self.swept.is_none_or(|last| now > last + SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.questions.retain(|_, question| {
                let Demand { askers, last_asked, .. } = *question.demand.lock();
                askers >= FIRST_QUORUM && now < last_asked + FORGOTTEN_AFTER
            });
        }
    }
}
