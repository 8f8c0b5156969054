//! Asks the apiserver for permits, keeps them, and withdraws them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use futures::future::join_all;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Reply};
use holdfast_replica::auth::Caller;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::permits::{Permit, Permits};
use super::prefetched::Prefetched;
use super::review::{self, Attributes};
use crate::data_dir::DataDir;
use crate::ledger::{Persisted, Unwritten};
use crate::serve::upstream::Upstream;

const MAX_UNFINISHED: usize = 64;

/// What to find out: for each verb, the first of the places where it is allowed.
#[derive(Clone, PartialEq)]
pub struct Questions {
    pub resource: Resource,
    /// Empty for the resource itself.
    pub subresource: String,
    pub verbs: Vec<&'static str>,
    /// Each is a namespace and a name, the widest first.
    pub places: Vec<(String, String)>,
}

impl Questions {
    /// Asks about the verbs in each of the namespaces, in their order.
    pub fn in_namespaces(resource: Resource, verbs: &[&'static str], namespaces: &[&str]) -> Self {
        let places = namespaces.iter().map(|&it| (it.into(), String::new())).collect();
        Self { resource, subresource: String::new(), verbs: verbs.into(), places }
    }

    /// Asks about the verbs in an object's namespace, and then for that object alone.
    pub fn of_object(resource: Resource, verbs: &[&'static str], namespace: &str, name: &str) -> Self {
        let places = ["", name].map(|name| (namespace.into(), name.into())).into();
        Self { places, ..Self::in_namespaces(resource, verbs, &[]) }
    }
}

/// A caller, with what it has shown.
#[derive(Clone)]
pub struct Asker {
    pub caller: Caller,
    pub credential: Credential,
}

/// A permit that the ledger does not have, as when that is full. It is checked like the others while its watch is open,
/// and allows no other request.
pub struct WatchPermit {
    permit: Permit,
    pub withdrawn: CancellationToken,
}

/// Why a request is allowed.
#[derive(Clone, Copy, PartialEq)]
pub enum Allowed {
    ByPermit,
    ByReview,
}

/// The keeper of permits, which decides by them or asks the apiserver. A clone is a handle to the same one.
#[derive(Clone)]
pub struct Authorizer {
    pub upstream: Upstream,
    pub permits: Arc<Persisted<Permits>>,
    /// What the apiserver has answered only in part. It is asked again at the next recheck.
    unfinished: Arc<Mutex<Vec<(Caller, Questions)>>>,
    /// The limit on open watches bounds these.
    pub(super) watch_permits: watch::Sender<Vec<Weak<WatchPermit>>>,
    pub(super) prefetched: Arc<Mutex<Prefetched>>,
}

impl Authorizer {
    /// Opens the ledger of permits.
    pub fn open(data: &DataDir, upstream: Upstream) -> anyhow::Result<Self> {
        Ok(Self {
            upstream,
            permits: Persisted::open(data)?,
            unfinished: Arc::default(),
            watch_permits: watch::Sender::default(),
            prefetched: Arc::default(),
        })
    }

    /// Gives what a caller's permits allow on a resource, in any group.
    pub fn rights_of(&self, caller: &Caller, plural: &str) -> Vec<Attributes> {
        let permits = self.permits.read();
        permits.of(caller).map(|permit| &permit.attributes).filter(|it| it.resource == plural).cloned().collect()
    }

    /// Whether one of the caller's permits covers the request.
    pub fn allows(&self, caller: &Caller, attributes: &Attributes) -> bool {
        self.permits.read().of(caller).any(|permit| permit.attributes.covers(attributes))
    }

    /// Decides a request by a permit, or else by a review. On a first yes it learns of the other `verbs` too: a program
    /// that has only ever stood by must be able to take over offline.
    pub async fn authorize(
        &self,
        asker: &Asker,
        attributes: &Attributes,
        verbs: &'static [&str],
    ) -> Result<Allowed, Reply> {
        if self.allows(&asker.caller, attributes) {
            return Ok(Allowed::ByPermit);
        }
        let Attributes { verb, group, version, resource, namespace, name, .. } = attributes;
        let resource = Resource::new(group, version, resource);
        match review::review(&self.upstream, &asker.credential, attributes).await {
            Ok(true) => {}
            Ok(false) => {
                let why = format!("is forbidden: the cluster does not let this caller {verb} it in {namespace:?}");
                return Err(Status::about(&resource, name, 403, "Forbidden", &why).into());
            }
            Err(why) if why.is_answer() => return Err(why.into_reply()),
            Err(why) => {
                let lack = format!(
                    "this caller was not allowed to {verb} {resource} in {namespace:?} through this edge before"
                );
                return Err(why.explain(lack));
            }
        }
        let mut questions = Questions::of_object(resource, verbs, namespace, name);
        questions.subresource.clone_from(&attributes.subresource);
        let (authorizer, asker) = (self.clone(), asker.clone());
        // On a slow link the client may give up first, and its next try should not start anew.
        let _ = tokio::spawn(async move { authorizer.learn(&asker, &questions).await }).await;
        Ok(Allowed::ByReview)
    }

    /// Makes a permit for a watch that a review has allowed. `None` if the ledger has a permit for it by now.
    pub fn permit_for_watch(&self, caller: &Caller, attributes: &Attributes) -> Option<Arc<WatchPermit>> {
        if self.allows(caller, attributes) {
            return None;
        }
        let permit = Permit::new(caller, attributes.clone());
        let held = Arc::new(WatchPermit { permit, withdrawn: CancellationToken::new() });
        self.watch_permits.send_modify(|all| {
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(&held));
        });
        Some(held)
    }

    fn watch_permits(&self) -> Vec<Arc<WatchPermit>> {
        self.watch_permits.borrow().iter().filter_map(Weak::upgrade).filter(|it| !it.withdrawn.is_cancelled()).collect()
    }

    /// Asks the apiserver, and keeps each yes. With no room for one it asks nothing, since a request may be waiting.
    pub async fn learn(&self, asker: &Asker, questions: &Questions) -> Result<(), Failure> {
        if self.permits.read().is_full() {
            return Ok(());
        }
        let Questions { resource, subresource, verbs, places } = questions;
        let widest = async |verb: &&str| {
            let mut verdicts: Vec<(Permit, bool)> = Vec::new();
            for (namespace, name) in places {
                let mut permit = Permit::new(&asker.caller, Attributes::new(verb, resource, namespace, name));
                permit.attributes.subresource.clone_from(subresource);
                if verdicts.last().is_none_or(|(last, is_allowed)| !is_allowed && *last != permit) {
                    verdicts.push((permit.clone(), self.review(&permit, &asker.credential).await?));
                }
            }
            Ok(verdicts)
        };
        let found: Vec<Result<_, Failure>> = join_all(verbs.iter().map(widest)).await;
        self.note(found.iter().flatten().flatten().cloned().collect()).await;
        found.into_iter().try_for_each(|verdicts| verdicts.map(drop)).inspect_err(|_| {
            let (mut unfinished, this) = (self.unfinished.lock(), (asker.caller.clone(), questions.clone()));
            if unfinished.len() < MAX_UNFINISHED && !unfinished.contains(&this) {
                unfinished.push(this);
            }
        })
    }

    /// Reviews the permits for a request that the apiserver has refused, and withdraws those that are denied. The
    /// refusal may have had another reason than RBAC.
    pub async fn doubt(&self, asker: &Asker, attributes: &Attributes) {
        let covers = |permit: &&Permit| permit.attributes.covers(attributes);
        let doubted: Vec<_> = self.permits.read().of(&asker.caller).filter(covers).cloned().collect();
        for permit in doubted {
            if self.review(&permit, &asker.credential).await == Ok(false) {
                self.note(vec![(permit, false)]).await;
            }
        }
    }

    /// Asks the apiserver whether a permit is due. An error is no verdict.
    pub async fn review(&self, permit: &Permit, credential: &Credential) -> Result<bool, Failure> {
        let is_held = self.permits.read().contains(permit);
        review::review_of(&self.upstream, credential, &permit.attributes, is_held).await
    }

    /// Keeps each yes as a permit, and withdraws the permit of each no. It resolves once the verdicts are on disk, or
    /// have failed to get there.
    pub async fn note(&self, verdicts: Vec<(Permit, bool)>) {
        let _ = self.permits.change(Unwritten::Holds, |permits| Ok((permits.note(verdicts), ()))).await;
    }

    /// Gives the permits that are to be checked again, for each caller.
    pub(super) fn by_caller(&self) -> BTreeMap<Caller, BTreeSet<Attributes>> {
        let (permits, of_watches) = (self.permits.read(), self.watch_permits());
        let mut by_caller = BTreeMap::<_, BTreeSet<_>>::new();
        for permit in permits.all().chain(of_watches.iter().map(|it| &it.permit)) {
            // The Node authorizer never changes its mind about Events, and each node would cost four reviews.
            let is_settled = permit.caller() == Caller::Kubelet && permit.attributes.resource == "events";
            if permit.session.is_none() && !is_settled {
                by_caller.entry(permit.caller()).or_default().insert(permit.attributes.clone());
            }
        }
        by_caller
    }

    /// Asks about each of a caller's permits, and withdraws those that no longer hold. They come in a random order, so
    /// that short connections reach all.
    pub(super) async fn recheck(&self, caller: &Caller, permits: &BTreeSet<Attributes>) {
        let mut permits = Vec::from_iter(permits);
        fastrand::shuffle(&mut permits);
        for attributes in permits {
            if review::recheck(&self.upstream, caller, attributes).await == Ok(false) {
                let permit = Permit::new(caller, attributes.clone());
                self.watch_permits().iter().filter(|it| it.permit == permit).for_each(|it| it.withdrawn.cancel());
                self.watch_permits.send_modify(|_| {});
                // The right may have been narrowed, and not taken away.
                self.prefetched.lock().retain(|other| other != caller);
                self.note(vec![(permit, false)]).await;
            }
        }
    }

    /// Erases all permits, for an edge that is revoked.
    pub async fn erase(&self) {
        self.permits.erase().await;
        self.prefetched.lock().retain(|_| false);
    }

    /// Asks again what the apiserver has answered only in part. Each stays on the list until it has been tried, since
    /// the connection may end first.
    pub(super) async fn finish_questions(&self) {
        let unfinished = self.unfinished.lock().clone();
        for this @ (caller, questions) in &unfinished {
            if let Some(credential) = self.upstream.replica.catalog().credential(caller)
                && self.learn(&Asker { caller: caller.clone(), credential }, questions).await.is_err()
            {
                continue;
            }
            self.unfinished.lock().retain(|other| other != this);
        }
    }
}
