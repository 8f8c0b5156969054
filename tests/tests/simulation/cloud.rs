//! The cloud's end of one connection. It carries out the steps of the real Applications against the model.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use fastrand::Rng;
use futures::FutureExt;
use holdfast_cloud::feeds::application::{Application, Input, Step};
use holdfast_cloud::feeds::barrier::{self, Barrier};
use holdfast_cloud::feeds::feed::Recipient;
use holdfast_cloud::informers::cache::Target;
use holdfast_common::mux::{Event, Mux, Side};
use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Body, Credential, Data, Failure, Frame, Remnant, Response, Verb};

use crate::informer::Replica;
use crate::model::{Model, Query};

/// Versions that a subscription has passed without events: after `from`, up to `to`.
pub struct Gap {
    pub scope: Scope,
    pub from: Version,
    pub to: Version,
}

/// What a task needs from outside its connection.
pub struct Surroundings<'a> {
    pub replica: &'a Replica,
    pub model: &'a Model,
    pub random: &'a mut Rng,
    pub gaps: &'a mut Vec<Gap>,
    /// Whether a task may be overtaken between any two of its steps.
    pub has_jitter: bool,
}

/// A barrier's ticket is its stream.
struct Running {
    application: Application<u64>,
    /// `None` while its last frame has not left.
    step: Option<Step<u64>>,
    credential: Credential,
    /// What reaches it from elsewhere than its stream.
    news: VecDeque<Input<u64>>,
    /// The version that the edge has last said that it holds.
    held: Version,
    /// The cluster's version at the read that asked for it, until its first sync has ended or begun anew.
    probed_at: Option<Version>,
}

enum Task {
    Application(Box<Running>),
    /// `unprobed` is gone once it waits in its Application's feed.
    Barrier {
        application: u64,
        unprobed: Option<(Barrier, Credential)>,
    },
    /// The one forwarded request that the edge itself makes.
    TokenReview(Credential),
}

pub struct Session {
    /// A receipt is the stream whose task waits for it.
    pub mux: Mux<u64>,
    /// What the Applications have sent.
    pub sent: Vec<Frame>,
    edge: &'static str,
    recipient: Recipient,
    tasks: BTreeMap<u64, Task>,
}

impl Session {
    pub fn new(edge: &'static str, remnants: &[Remnant]) -> Self {
        let mut mux = Mux::new(Side::Cloud);
        mux.expect_remnants(remnants);
        Self { mux, sent: Vec::new(), edge, recipient: Recipient::default(), tasks: BTreeMap::new() }
    }

    fn running(&mut self, stream: u64) -> Option<&mut Running> {
        match self.tasks.get_mut(&stream)? {
            Task::Application(running) => Some(running),
            _ => None,
        }
    }

    pub fn receive(&mut self, frame: Frame) {
        let Some(Event::Opened(held, first)) = self.mux.receive(frame) else { return };
        match self.route(first) {
            Ok(task) => _ = self.tasks.insert(held.stream, task),
            Err(why) => self.mux.release(held.stream, || why),
        }
    }

    fn route(&mut self, first: Body) -> Result<Task, Failure> {
        Ok(match first {
            Body::Application(first) => {
                let (credential, held) = (first.credential.clone().unwrap(), first.held.unwrap_or_default().version);
                let mut application = Application::new(first, self.recipient.clone()).unwrap();
                let step = Some(application.step(Input::Done));
                Task::Application(Box::new(Running {
                    application,
                    step,
                    credential,
                    news: VecDeque::new(),
                    held,
                    probed_at: None,
                }))
            }
            Body::Barrier(first) => {
                let (application, credential) = (first.application, first.credential.clone().unwrap());
                let followed = &self.running(application).ok_or_else(barrier::orphaned)?.application.scope;
                Task::Barrier { application, unprobed: Some((Barrier::new(first, followed).unwrap(), credential)) }
            }
            Body::Request(review) => Task::TokenReview(review.credential.unwrap()),
            other => panic!("{other:?} opens a stream"),
        })
    }

    /// The next message for the edge.
    pub fn pop(&mut self, now: Instant) -> Option<Bytes> {
        let (message, receipt) = self.mux.pop(now).unwrap()?;
        if let Some(running) = receipt.and_then(|stream| self.running(stream)) {
            running.step = Some(running.application.step(Input::Done));
        }
        Some(message)
    }

    pub fn recheck(&mut self) {
        for task in self.tasks.values_mut() {
            if let Task::Application(running) = task {
                running.news.push_front(Input::Recheck);
            }
        }
    }

    pub fn fail_one(&mut self, random: &mut Rng) {
        if let Some(running) = random.choice(self.tasks.keys().copied()).and_then(|stream| self.running(stream)) {
            running.news.push_back(Input::InformerFailed(Failure::unavailable("down")));
        }
    }

    /// Lets one task work, until it has had a turn at its feed. False if none has anything to do.
    pub fn work(&mut self, around: &mut Surroundings<'_>) -> bool {
        let mut streams: Vec<_> = self.tasks.keys().copied().collect();
        around.random.shuffle(&mut streams);
        streams.into_iter().any(|stream| {
            let mut has_worked = false;
            while self.advance(stream, around) {
                has_worked = true;
                let is_waiting = self.running(stream).is_some_and(|it| matches!(it.step, Some(Step::Wait)));
                if is_waiting || (around.has_jitter && around.random.u8(..4) == 0) {
                    break;
                }
            }
            has_worked
        })
    }

    /// False if the task has to wait.
    fn advance(&mut self, stream: u64, around: &mut Surroundings<'_>) -> bool {
        let Some(task) = self.tasks.remove(&stream) else { return false };
        if self.mux.end_of(stream).is_some_and(|end| *end != holdfast_common::mux::End::Finished) {
            self.end(stream, Ok(()));
            return true;
        }
        match task {
            Task::Application(mut running) => match running.step.take() {
                Some(Step::End(end)) => self.end(stream, end),
                step => {
                    let has_moved = step.is_some_and(|step| self.carry_out(step, stream, &mut running, around));
                    self.tasks.insert(stream, Task::Application(running));
                    return has_moved;
                }
            },
            Task::Barrier { application, unprobed: Some((barrier, credential)) } => {
                match (self.probe(around.model, &credential, barrier.verb, &barrier.scope), self.running(application)) {
                    (Ok(seen), Some(running)) => {
                        running.news.push_back(Input::Barrier(barrier, seen, stream));
                        self.tasks.insert(stream, Task::Barrier { application, unprobed: None });
                    }
                    (probed, _) => self.end(stream, probed.and(Err(barrier::orphaned()))),
                }
            }
            waiting @ Task::Barrier { .. } => {
                self.tasks.insert(stream, waiting);
                return false;
            }
            Task::TokenReview(credential) => {
                let user = around.model.reach().and_then(|()| around.model.rights.user(self.edge, &credential));
                let replied = user.map(|user| {
                    let bytes =
                        serde_json::json!({ "status": { "userInfo": { "username": user } } }).to_string().into();
                    let data = Some(Data { bytes, last: true });
                    self.mux.post(stream, Body::Response(Response { code: 201, headers: Vec::new(), data }));
                });
                self.end(stream, replied);
            }
        }
        true
    }

    fn end(&mut self, stream: u64, end: Result<(), Failure>) {
        self.tasks.remove(&stream);
        self.mux.release(stream, || end.expect_err("it has ended without a word"));
        let is_orphaned = |_: &u64, task: &mut Task| matches!(task, Task::Barrier { application, unprobed: None } if *application == stream);
        for (barrier, _) in self.tasks.extract_if(.., is_orphaned) {
            self.mux.release(barrier, barrier::orphaned);
        }
    }

    fn probe(
        &self,
        model: &Model,
        credential: &Credential,
        verb: Verb,
        scope: &Scope,
    ) -> Result<Option<Target>, Failure> {
        model.reach()?;
        model.rights.authorize(self.edge, credential, verb, scope)?;
        let sees_nothing =
            verb == Verb::Watch && model.rights.authorize(self.edge, credential, Verb::List, scope).is_err();
        Ok((!sees_nothing).then(|| model.target(scope.clone(), verb)))
    }

    /// False if the step has to wait.
    fn carry_out(
        &mut self,
        step: Step<u64>,
        stream: u64,
        running: &mut Running,
        around: &mut Surroundings<'_>,
    ) -> bool {
        let (model, scope) = (around.model, running.application.scope.clone());
        let input = match step {
            Step::Probe(verb) => {
                let seen = self.probe(model, &running.credential, verb, &scope);
                running.probed_at = matches!(seen, Ok(Some(_))).then(|| model.version());
                Input::Probed(seen)
            }
            Step::Review { known } => Input::Reviewed(
                model.reach().and_then(|()| model.rights.review(self.edge, &running.credential, &scope, known)),
            ),
            Step::FindInformer => Input::Found(Ok(around.replica.cache.clone())),
            Step::ClusterVersion => Input::ClusterAt(model.reach().map(|()| model.version())),
            Step::Turn { .. } => Input::Turn { budget: around.random.usize(1..600) },
            Step::Send(body) if self.mux.may_send(stream, &body) != Ok(true) => {
                running.step = Some(Step::Send(body));
                return false;
            }
            Step::Send(body) => {
                match &*body {
                    Body::Commit(commit) => {
                        check_gate(model, &scope, running.probed_at.take(), commit.version);
                        let gap = Gap { scope: (*scope).clone(), from: running.held, to: commit.version };
                        around.gaps.extend((running.held > 0).then_some(gap));
                    }
                    Body::Resync(_) => running.probed_at = None,
                    Body::Restored(_) => panic!("the cluster is never restored"),
                    _ => {}
                }
                self.send(stream, *body);
                return true;
            }
            Step::Stale(_) => {
                self.send(stream, Body::Stale(Default::default()));
                return true;
            }
            Step::Pass(barrier, passed) => {
                self.mux.post(barrier, Body::Passed(passed));
                self.end(barrier, Ok(()));
                Input::Done
            }
            Step::Started | Step::RecheckIn(_) => Input::Done,
            Step::Wait | Step::End(_) => match self.next_input(stream, running) {
                Some(input) => input,
                None => {
                    running.step = Some(step);
                    return false;
                }
            },
        };
        running.step = Some(running.application.step(input));
        true
    }

    fn send(&mut self, stream: u64, body: Body) {
        self.sent.push(Frame::new(stream, body.clone()));
        let parcel = self.mux.label(stream, &body).pack(body);
        self.mux.push(parcel, Some(stream));
    }

    /// A feed gets its turn only when it was woken, as in the real cloud.
    fn next_input(&mut self, stream: u64, running: &mut Running) -> Option<Input<u64>> {
        match self.mux.read_message(stream).unwrap().map(|body| *body) {
            Some(Body::ReplicaState(held)) => {
                running.held = held.version;
                Some(Input::ReplicaState(held))
            }
            Some(Body::Inventory(inventory)) => Some(Input::Inventory(inventory)),
            Some(other) => panic!("an Application is handed {other:?}"),
            None => running
                .news
                .pop_front()
                .or_else(|| running.application.wake.notified().now_or_never().map(|()| Input::Woken)),
        }
    }
}

/// A first sync is no older than the read that asked for it.
fn check_gate(model: &Model, scope: &Scope, probed_at: Option<Version>, version: Version) {
    // The tests of single rules have queries of their own.
    let Some(query) = Query::ALL.into_iter().find(|query| query.scope() == *scope) else { return };
    let is_new_enough = |from| model.first_true(query, &model.select(query, version), from).is_some();
    assert!(probed_at.is_none_or(is_new_enough), "stale: a first sync of {query:?} is older than {probed_at:?}");
}
