//! Get, list and watch: drives a read to its answer.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::api::table;
use holdfast_proto::wire::{Credential, Failure, Reply, Verb};
use http::request::Parts;
use tokio::time::Instant;

use super::documents::no_such_path;
use super::list::List;
use super::options::{self, ReadRequest};
use super::path::ObjectsPath;
use super::render::Renderer;
use super::respond::{self, Response};
use super::rewrite::LocalApi;
use super::{Metaserver, forward, watch};
use crate::link::SILENCE;
use crate::metrics::Source;
use crate::replica::catalog::Subscription;
use crate::replica::discovery::Lookup;
use crate::replica::handle::unix_time;
use crate::replica::input::{Ask, Command, Need, Outcome};
use crate::replica::is_never_replicated;
use crate::replica::reading::cursor::Cursor;
use crate::replica::reading::read::{Read, Served, Step};
use crate::store;

/// For all barriers of one read, so that it falls back within 5 s.
const BARRIER_TIMEOUT: Duration = Duration::from_millis(4700);
/// A first sync goes on after the read has given up on it.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(55);

enum Checked {
    Read(ReadRequest),
    Refuse(Status),
    /// With the answer to give if the link is down, where there is a better one than 503.
    Forward {
        offline: Option<Reply>,
    },
}

/// A read, and how its answer is to look.
struct Reading {
    read: Read,
    request: ReadRequest,
    local_api: Option<Arc<LocalApi>>,
}

impl Metaserver {
    pub(super) async fn read(
        self: &Arc<Self>,
        head: &Parts,
        credential: Credential,
        path: ObjectsPath,
    ) -> Result<Response, Reply> {
        let forward = || self.forward(forward::request(head, credential.clone(), Bytes::new()));
        let request = match self.check(head, &path) {
            Checked::Read(request) => request,
            Checked::Refuse(status) => return Err(status.into()),
            Checked::Forward { offline } => {
                return forward()
                    .await
                    .map_err(|why| offline.filter(|_| why.is_unavailable()).unwrap_or_else(|| why.into_reply()));
            }
        };
        let local_api =
            self.local_api.clone().filter(|_| credential == Credential::KUBELET && LocalApi::concerns(&request.scope));
        let is_rewritten = local_api.is_some();
        let forward = || async {
            match is_rewritten {
                // The apiserver's answer would send pods past the edge.
                true => Err(Failure::unavailable("the kubelet gets this from the replica alone")),
                false => forward().await,
            }
        };
        let started = Instant::now();
        let caller = self.identify(&credential).await?;
        let mut read =
            Read::new(caller, credential.clone(), request.verb, Arc::new(request.scope.clone()), request.freshness);
        read.offline = self.link.why_unusable();
        let _hold = self.replica.catalog().holds.add(read.caller.clone(), read.scope.clone());
        let mut deadline = started + BARRIER_TIMEOUT;
        let (mut reading, mut decided) = (Box::new(Reading { read, request, local_api }), None);
        loop {
            let step = match decided {
                Some(step) => step,
                None => {
                    let metaserver = self.clone();
                    let advanced;
                    (advanced, reading) = self.replica.read(move || (metaserver.advance(&mut reading), reading)).await;
                    match advanced {
                        ControlFlow::Break(response) => return Ok(response),
                        ControlFlow::Continue(step) => step,
                    }
                }
            };
            let read = &mut reading.read;
            decided = match step {
                Step::Ask(ask) => read.learn(self.ask(ask, &mut deadline).await),
                // `advance` answers those itself.
                Step::Serve(_) => None,
                Step::Forward => match forward().await {
                    Err(why) if why.is_unavailable() => read.learn(why.into()),
                    forwarded => return self.heed(read, forwarded).await,
                },
                Step::Failed(id, error) => {
                    self.replica.report(id, &error);
                    return match forward().await {
                        Err(why) if why.is_unavailable() => {
                            Err(why.explain(format_args!("cannot read {}: {error}", read.scope)))
                        }
                        forwarded => self.heed(read, forwarded).await,
                    };
                }
                Step::Refuse(reply) if reply.code == 410 && read.verb == Verb::Watch => {
                    return Ok(watch::refusal(&reply));
                }
                Step::Refuse(reply) => return Err(reply),
                Step::Uncovered => {
                    let catalog = self.replica.catalog();
                    return Err(match catalog.discovery.look_up(&path.resource) {
                        // A resource that is being set up can be missing from discovery.
                        Lookup::Absent if !read.is_to_be_retried() => {
                            no_such_path(&catalog.discovery, &path.resource.group)
                        }
                        _ => read.refusal(format_args!("this edge does not hold {} for this caller", read.scope)),
                    });
                }
            };
        }
    }

    /// Takes one step, and answers if the replica can. It waits for the disk.
    fn advance(&self, Reading { read, request, local_api }: &mut Reading) -> ControlFlow<Response, Step> {
        let served = match read.step(&self.replica.catalog(), &self.replica.reader) {
            Step::Serve(served) => served,
            other => return ControlFlow::Continue(other),
        };
        let id = served.cursor.subscription.id;
        let mut renderer = Renderer::new(request.shape, served.cursor.subscription.kinds.clone());
        renderer.local_api = local_api.clone();
        match self.answer(read, request, served, renderer) {
            Ok(response) => ControlFlow::Break(response),
            Err(error) => ControlFlow::Continue(Step::Failed(id, error)),
        }
    }

    /// A caller's own 403 withdraws its grant, whichever way the read went.
    async fn heed(&self, read: &Read, forwarded: Result<Response, Failure>) -> Result<Response, Reply> {
        let why = match forwarded {
            Ok(response) => return Ok(response),
            Err(why) => why,
        };
        if why.code() == 403 {
            self.replica.carry_out(Command::Denied(read.ask(Need::Follow), why.clone().into())).await;
        }
        Err(why.into_reply())
    }

    fn check(&self, head: &Parts, path: &ObjectsPath) -> Checked {
        let catalog = self.replica.catalog();
        let no_such_path = || Some(no_such_path(&catalog.discovery, &path.resource.group));
        let lookup = catalog.discovery.look_up(&path.resource);
        if let Lookup::Found(described) = lookup {
            let misplaced = if described.namespaced {
                path.namespace.is_none() && path.name.is_some()
            } else {
                path.namespace.is_some()
            };
            if misplaced || !described.watchable {
                return Checked::Forward { offline: no_such_path().filter(|_| misplaced) };
            }
        }
        let (query, accept) = (head.uri.query().unwrap_or_default(), forward::header(head, "accept"));
        match options::parse(path, query, &accept, catalog.discovery.minor_version.unwrap_or(u32::MAX)) {
            Ok(request) if is_never_replicated(&request.scope) => Checked::Forward { offline: None },
            Ok(request) => Checked::Read(request),
            Err(_) if matches!(lookup, Lookup::Absent) => Checked::Forward { offline: no_such_path() },
            // A client that takes no JSON should learn of it before the day that the link is down.
            Err(status) if status.code == 406 && !is_never_replicated(&Scope::all(path.resource.clone(), None)) => {
                Checked::Refuse(status)
            }
            // The apiserver authorises first, and has its own words for the error.
            Err(status) => Checked::Forward { offline: Some(status.into()) },
        }
    }

    async fn ask(&self, ask: Ask, barrier_deadline: &mut Instant) -> Outcome {
        let (need, scope, asked) = (ask.need, ask.scope.clone(), std::time::Instant::now());
        let deadline = if need == Need::Follow { Instant::now() + FOLLOW_TIMEOUT } else { *barrier_deadline };
        let why = tokio::select! {
            outcome = self.replica.ask(ask) => {
                if need == Need::Follow {
                    *barrier_deadline = Instant::now() + BARRIER_TIMEOUT;
                }
                return outcome;
            }
            why = self.link.silence(SILENCE) => why,
            () = tokio::time::sleep_until(deadline) => match need {
                _ if self.replica.was_slow_since(asked) => "this edge's disk is slow".into(),
                Need::Follow => format!("the cloud has not finished sending {scope}"),
                Need::Barrier { .. } => format!("the cloud was too slow to confirm that {scope} is current"),
            },
        };
        Failure::unavailable(why).into()
    }

    fn why_stale(&self, read: &Read, subscription: &Subscription) -> String {
        let cause = read.offline.as_deref().unwrap_or_default();
        match subscription.trouble.as_deref() {
            _ if self.link.why_unusable().is_some() => format!("the cluster cannot be reached ({cause})"),
            Some(trouble) if trouble != cause => format!("{cause}; {trouble}"),
            _ => cause.into(),
        }
    }

    fn answer(
        &self,
        read: &Read,
        request: &ReadRequest,
        Served { cursor, stale }: Served,
        renderer: Renderer,
    ) -> store::Result<Response> {
        let warning =
            stale.then(|| staleness(&self.why_stale(read, &cursor.subscription), cursor.subscription.head.confirmed));
        let kinds = cursor.subscription.kinds.clone();
        let mut response = match request.verb {
            Verb::Get => get(&cursor, renderer)?,
            Verb::List => List::new(cursor, renderer, request)?.respond(self.replica.clone())?,
            Verb::Watch => self.watch(read.caller.clone(), &read.credential, cursor, renderer, request.watch)?,
        };
        respond::pass_on_warnings(&mut response, &kinds.warnings);
        warning.iter().for_each(|text| respond::warn(&mut response, text));
        response.extensions_mut().insert(if read.offline.is_some() { Source::Offline } else { Source::Replica });
        Ok(response)
    }
}

fn staleness(cause: &str, confirmed: u64) -> String {
    let time = crate::status::timestamp(confirmed);
    let age = unix_time().checked_sub(confirmed).map(|age| format!(", at most {} old", table::age(age as i64)));
    format!("holdfast: {cause:.400}; this is stored data, last confirmed at {time}{}", age.unwrap_or_default())
}

fn get(cursor: &Cursor, mut renderer: Renderer) -> store::Result<Response> {
    let Some(record) = cursor.get()? else {
        return Ok(respond::reply(
            Status::not_found(&cursor.scope.resource, cursor.scope.name().unwrap_or_default()).into(),
        ));
    };
    renderer.object(Record::split(&record)?)?;
    renderer.out.push(b'\n');
    Ok(respond::json(renderer.out))
}
