//! Takes a get, list or watch to its answer, as a step function: from the replica, from the apiserver, or a refusal.

use holdfast_proto::wire::{Failure, Reply};
use holdfast_replica::Catalog;
use holdfast_replica::catalog::Hold;
use holdfast_replica::discovery::Lookup;
use holdfast_replica::input::{Ask, Command, Need, Outcome};
use holdfast_replica::reading::read::{self, Read, Served};
use holdfast_replica::store::rows::SubscriptionId;
use holdfast_replica::store::{self, Reader};

use super::nearest::nearest;
use super::source::no_such_path;

/// What is to be done next for a read.
pub enum Step {
    /// Give it to the engine, and answer with [`Input::Answered`].
    Ask(Ask),
    /// The last step, unless the store fails: that is [`Input::Unreadable`].
    Serve(Served),
    /// The last step, unless it fails: that is [`Input::NotForwarded`].
    Forward {
        /// For the engine, since it may show damage.
        unreadable: Option<(SubscriptionId, store::Error)>,
    },
    /// The last step.
    Refuse {
        reply: Reply,
        /// It must be on disk before the client has the reply.
        withdrawal: Option<Box<Command>>,
    },
}

/// What has come of a read's last step.
pub enum Input {
    Begin,
    Answered(Outcome),
    Unreadable(SubscriptionId, store::Error),
    NotForwarded(Failure),
}

/// A read on its way to an answer.
pub struct Reading {
    pub read: Read,
    /// Why the store could not answer. It is not tried again.
    store_error: Option<String>,
    /// So that its scope does not make room for another before the read has had it.
    _hold: Hold,
}

fn refuse(reply: Reply) -> Step {
    Step::Refuse { reply, withdrawal: None }
}

impl Reading {
    /// Begins a read, and holds its scope for as long as it lasts.
    pub fn new(read: Read, catalog: &Catalog) -> Self {
        let _hold = catalog.holds.add(read.caller.clone(), read.scope.clone());
        Self { read, store_error: None, _hold }
    }

    /// Whether the step for this input may wait for the disk.
    pub fn needs_store(input: &Input) -> bool {
        !matches!(input, Input::NotForwarded(why) if !why.is_unavailable())
    }

    /// Takes in what has happened, and decides on the next step.
    pub fn step(&mut self, input: Input, catalog: &Catalog, reader: &Reader) -> Step {
        let decided = match input {
            Input::Begin => None,
            Input::Answered(outcome) => self.read.learn(outcome),
            Input::Unreadable(id, error) => Some(read::Step::Failed(id, error)),
            Input::NotForwarded(why) if !why.is_unavailable() => return self.refused(why),
            Input::NotForwarded(why) => match &self.store_error {
                Some(error) => return refuse(why.explain(format_args!("cannot read {}: {error}", self.read.scope))),
                // From here on it is an offline read.
                None => self.read.learn(why.into()),
            },
        };
        let step = decided.unwrap_or_else(|| self.read.step(catalog, reader));
        if matches!(step, read::Step::Forward | read::Step::Failed(..))
            && let Some(reply) = self.read.refusal_outside_view(catalog)
        {
            return refuse(reply);
        }
        match step {
            read::Step::Ask(ask) => Step::Ask(ask),
            read::Step::Serve(served) => Step::Serve(served),
            read::Step::Forward => Step::Forward { unreadable: None },
            read::Step::Failed(id, error) => {
                self.store_error = Some(error.to_string());
                Step::Forward { unreadable: Some((id, error)) }
            }
            read::Step::Refuse(reply) => refuse(reply),
            read::Step::Uncovered => refuse(self.why_uncovered(catalog)),
        }
    }

    /// A caller's own 403 withdraws its grant, whichever way the read went.
    fn refused(&self, why: Failure) -> Step {
        let denial = || Command::Denied(self.read.ask(Need::Follow), why.clone()).into();
        Step::Refuse { withdrawal: (why.code() == 403).then(denial), reply: why.into_reply() }
    }

    fn why_uncovered(&self, catalog: &Catalog) -> Reply {
        let scope = &self.read.scope;
        match catalog.discovery.look_up(&scope.resource) {
            // A resource that is being set up can be missing from discovery.
            Lookup::Absent if !self.read.is_to_be_retried() => no_such_path(&catalog.discovery, &scope.resource.group),
            _ => {
                let nearest = nearest(catalog, &self.read.caller, self.read.verb, scope);
                let advice = nearest.map(|it| format!(" (the nearest read that works is `{it}`)")).unwrap_or_default();
                self.read.refusal(format_args!("this edge does not hold {scope} for this caller{advice}"))
            }
        }
    }
}
