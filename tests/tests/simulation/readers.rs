//! Gets and lists, through the real steps of a read, and the checks of what they are given.

use holdfast_agent::serve::callers::{self, Conclusion, Recognized};
use holdfast_agent::serve::reading::{Input, Reading, Step};
use holdfast_common::mux::End;
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::wire::{Body, Credential, Failure, Reply, Verb};
use holdfast_replica::auth::Caller;
use holdfast_replica::input::{self, Command, Outcome};
use holdfast_replica::reading::read::{Freshness, Read, Served};
use holdfast_tests::api::name;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::model::{Query, State};
use crate::rights::Epoch;
use crate::world::Simulation;

/// A read that is under way.
pub struct Request {
    pub query: Query,
    credential: Credential,
    verb: Verb,
    freshness: Freshness,
    /// The cluster's version when it began.
    began: Version,
    began_epoch: Epoch,
    stage: Stage,
}

enum Stage {
    New,
    /// Its token's review is on this stream.
    Verifying(u64),
    Asking(Box<Reading>, oneshot::Receiver<Outcome>),
    Ended(Option<Box<Reading>>),
}

impl Request {
    /// Of one that has been served.
    pub fn read(&self) -> &Read {
        let Stage::Ended(Some(reading)) = &self.stage else { panic!("{self} has not been served") };
        &reading.read
    }
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { verb, query, freshness, credential, began, .. } = self;
        write!(f, "{verb:?} {query:?} {freshness:?} as {:?}, begun at {began}", credential.token())
    }
}

pub enum Ending {
    Served(Served),
    Expired,
    Forwarded,
    Refused,
}

pub fn parse(record: Record<'_>) -> Value {
    serde_json::from_slice(record.json).unwrap()
}

impl Simulation {
    pub fn request(&self, query: Query, verb: Verb, freshness: Freshness) -> Request {
        self.request_as(Credential::EDGE, query, verb, freshness)
    }

    pub fn request_as(&self, credential: Credential, query: Query, verb: Verb, freshness: Freshness) -> Request {
        let (began, began_epoch) = (self.model.version(), self.model.rights.epoch());
        Request { query, credential, verb, freshness, began, began_epoch, stage: Stage::New }
    }

    /// Takes a read as far as it can go without the cloud.
    pub fn poll(&mut self, request: &mut Request) -> Option<Ending> {
        let (mut reading, mut input) = match std::mem::replace(&mut request.stage, Stage::Ended(None)) {
            Stage::Asking(reading, mut outcome) => match outcome.try_recv() {
                Ok(outcome) => (reading, Input::Answered(outcome)),
                Err(_) => {
                    request.stage = Stage::Asking(reading, outcome);
                    return None;
                }
            },
            stage => {
                let Ok(caller) = self.identify(request, stage)? else { return Some(Ending::Refused) };
                let Request { credential, verb, query, freshness, .. } = request;
                let mut read = Read::new(caller, credential.clone(), *verb, query.scope().into(), *freshness);
                read.offline = self.edge.connection.is_none().then(|| "no link".into());
                (Box::new(Reading::new(read, &self.catalog())), Input::Begin)
            }
        };
        let mut is_forwarded = false;
        loop {
            input = match reading.step(input, &self.catalog(), &self.engine().reader()) {
                Step::Ask(ask) => {
                    let (reader, outcome) = oneshot::channel();
                    request.stage = Stage::Asking(reading, outcome);
                    self.process(vec![input::Input::Ask(ask, reader)]);
                    return None;
                }
                Step::Serve(served) => {
                    request.stage = Stage::Ended(Some(reading));
                    self.check_access(request, &served);
                    return Some(Ending::Served(served));
                }
                Step::Forward { unreadable: Some((_, error)) } => panic!("store: {error}"),
                Step::Forward { unreadable: None } => match self.forward(&reading.read) {
                    Ok(()) => return Some(Ending::Forwarded),
                    Err(why) => {
                        is_forwarded = true;
                        Input::NotForwarded(why)
                    }
                },
                Step::Refuse { reply, withdrawal } => {
                    self.command(withdrawal.map(|command| *command));
                    if reply.code == 403 {
                        self.count("refused read");
                        let Read { caller, verb, scope, .. } = &reading.read;
                        let is_granted = self.catalog().grants_for(caller, *verb, scope).next().is_some();
                        assert!(!(is_forwarded && is_granted), "a grant outlives the apiserver's refusal: {request}");
                    }
                    return Some(if reply.code == 410 { Ending::Expired } else { Ending::Refused });
                }
            };
        }
    }

    pub fn command(&mut self, command: Option<Command>) {
        if let Some(command) = command {
            self.process(vec![input::Input::Command(command, oneshot::channel().0)]);
        }
    }

    fn forward(&self, read: &Read) -> Result<(), Failure> {
        self.edge.connection.as_ref().ok_or(End::Lost)?;
        self.model.reach()?;
        self.model.rights.authorize(self.edge.name, &read.credential, read.verb, &read.scope)
    }

    /// `None` while the token's review is under way.
    fn identify(&mut self, request: &mut Request, stage: Stage) -> Option<Result<Caller, Reply>> {
        let token = match self.edge.callers.recognize(&request.credential, &self.catalog(), self.now) {
            Recognized::Caller(caller) if matches!(stage, Stage::New) => return Some(Ok(caller)),
            _ => request.credential.token().unwrap(),
        };
        let numbers = self.engine().numbers();
        let review = match (self.edge.connection.as_mut().map(|it| &mut it.edge), stage) {
            (None, _) => Err(End::Lost.into()),
            (Some(mux), Stage::Verifying(stream)) => {
                let review = match mux.read_data(stream) {
                    Ok(Some(data)) => Ok(Reply::json(201, data.bytes)),
                    Ok(None) => {
                        request.stage = Stage::Verifying(stream);
                        return None;
                    }
                    Err(end) => Err(end.into()),
                };
                mux.release(stream, || unreachable!("an opener gives no reason"));
                review
            }
            (Some(mux), _) => {
                let review = Body::Request(callers::review_of(token));
                let stream = mux.open(&numbers, &review).unwrap().stream;
                mux.post(stream, review);
                request.stage = Stage::Verifying(stream);
                return None;
            }
        };
        let Conclusion { to_store, caller, is_verified } = callers::conclude(token, review, &self.catalog());
        self.command(to_store);
        if is_verified {
            self.edge.callers.trust(token, &self.catalog(), self.now);
        }
        Some(caller)
    }

    /// What claims to be fresh needs the right at some moment while it was read. Anything else needs to have had it.
    fn check_access(&mut self, request: &Request, Served { stale, .. }: &Served) {
        let Request { credential, verb, query, freshness, began_epoch, .. } = request;
        let (rights, edge, scope) = (&self.model.rights, self.edge.name, query.scope());
        let was_allowed = match freshness {
            Freshness::Newest if !stale => rights.has_allowed(*began_epoch, edge, credential, *verb, &scope),
            _ => rights.has_ever_allowed(edge, credential, *verb, &scope),
        };
        assert!(was_allowed, "served without the right: {request}");
        if credential.token().is_some() {
            self.count("read with a token");
        }
    }

    /// Reads the answer to a get or a list, and checks it.
    pub fn check(&mut self, request: &Request, served: &Served) -> State {
        let Request { query, verb, .. } = request;
        let cursor = &served.cursor;
        let mut objects = Vec::new();
        if *verb == Verb::Get {
            objects.extend(cursor.get().unwrap().map(|record| parse(Record::split(&record).unwrap())));
        } else {
            let mut scan = cursor.scan(None, None).unwrap();
            while !scan.done {
                let keep = |record: Record<'_>| {
                    objects.push(parse(record));
                    Ok(())
                };
                cursor.list(&mut scan, keep).unwrap();
            }
        }
        let answer: State = objects.into_iter().map(|object| (name(&object).into(), object)).collect();
        if cursor.subscription.is_view() {
            self.check_view_answer(*query, cursor.version, &answer);
            self.check_moment(request, self.source_version(), served);
        } else {
            let expected = self.model.select(*query, cursor.version);
            assert_eq!(answer, expected, "wrong answer: {query:?} at {}", cursor.version);
            self.check_moment(request, cursor.version, served);
        }
        answer
    }

    /// Checks that the cluster's version `at`, which an answer is made from, is new enough.
    fn check_moment(&mut self, request: &Request, at: Version, Served { cursor, stale }: &Served) {
        let Request { query, verb, freshness, began, .. } = request;
        let answer = self.model.select(*query, at);

        // A list says when it was true. For a get, assume the earliest moment that fits.
        let earlier = self.edge.latest.get(&(*query, *verb)).copied().unwrap_or_default();
        let moment = if *verb == Verb::Get { self.model.first_true(*query, &answer, earlier) } else { Some(at) };
        assert!(moment >= Some(earlier), "backwards: {query:?} at {at} after {earlier}");
        self.edge.latest.insert((*query, *verb), moment.unwrap());

        match *freshness {
            Freshness::Newest if !stale => {
                assert!(
                    self.model.first_true(*query, &answer, *began).is_some(),
                    "stale: {query:?} is older than {began}"
                );
                self.count("fresh read");
            }
            Freshness::AtLeast(wanted) => {
                assert!(cursor.version >= wanted, "stale: {query:?} is older than it asked for");
                let is_clusters = wanted <= self.model.version();
                let is_new_enough = !is_clusters || self.model.first_true(*query, &answer, wanted).is_some();
                assert!(is_new_enough, "stale: {query:?} is made from something older than it asked for");
            }
            _ => self.count("offline read"),
        }
    }
}
