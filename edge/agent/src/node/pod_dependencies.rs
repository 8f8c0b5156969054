//! Keeps what this node's pods need to start, for as long as they exist, and forgets their tokens afterwards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_common::backoff::Backoff;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Verb};
use holdfast_replica::Catalog;
use holdfast_replica::auth::Caller;
use holdfast_replica::input::{Ask, Command, Need, Outcome};
use holdfast_replica::store::rows::SubscriptionId;
use serde::de::DeserializeOwned;

use super::kinds::pod::Pod;
use super::kinds::volume::Dependency;
use super::needs::{self, CLAIMS, VOLUMES};
use super::pods::PodView;
use super::stored;
use crate::controller::{Action, Controller, Trigger, on_catalog};
use crate::serve::upstream::Upstream;

/// The Node authorizer learns of a pod a moment after the edge does, so the first retry comes soon.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Also how often all is asked for again, so that none of it lapses.
const LAST_RETRY: Duration = Duration::from_secs(600);
const AT_ONCE: usize = 8;

/// The controller that has the replica follow what this node's pods need.
pub struct PodDependencies {
    upstream: Upstream,
    pods: Arc<Scope>,
    view: PodView,
    /// The UIDs of the pods at the last look.
    seen: BTreeSet<String>,
    /// What could not be followed since the last retry.
    failed: BTreeSet<Scope>,
    backoff: Backoff,
    /// When `failed` is to be tried again.
    retry_at: Instant,
}

impl Controller for PodDependencies {
    const NAME: &str = "keep what the pods need";

    fn triggers(&self) -> Vec<Trigger> {
        let rights = |catalog: &Arc<Catalog>| {
            let grants = catalog.grants.keys().filter(|(caller, _)| *caller == Caller::Kubelet);
            (grants.count(), catalog.issued.len())
        };
        let replica = &self.upstream.replica;
        vec![
            stored::on_change_of(replica, &["pods", CLAIMS, VOLUMES]),
            on_catalog(replica, rights),
            self.view.trigger(),
        ]
    }

    /// It has a backoff of its own, since what fails for one pod must not hold up the next pod.
    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        self.upstream.link.established().await;
        let failed_before = self.failed.clone();
        let is_retry = Instant::now() >= self.retry_at;
        if is_retry {
            self.failed.clear();
        }
        let catalog = self.upstream.replica.catalog();
        // A device without a kubelet has no right to ask.
        let has_kubelet = catalog.has_grants(&Caller::Kubelet) || !catalog.issued.is_empty();
        drop(catalog);
        if has_kubelet {
            self.look().await;
        }

        if self.failed.is_empty() {
            return Ok(Action::Requeue(LAST_RETRY));
        }
        let has_new_failure = !self.failed.is_subset(&failed_before);
        if has_new_failure {
            self.backoff.reset();
        }
        if has_new_failure || is_retry {
            self.retry_at = Instant::now() + self.backoff.pause();
        }
        Ok(Action::Requeue(self.retry_at.saturating_duration_since(Instant::now())))
    }
}

impl PodDependencies {
    /// Makes a controller that has seen no pod yet.
    pub fn new(node_name: &str, upstream: Upstream, view: PodView) -> Self {
        Self {
            upstream,
            pods: stored::pods_of(node_name).into(),
            view,
            seen: BTreeSet::new(),
            failed: BTreeSet::new(),
            backoff: Backoff::new(FIRST_RETRY, LAST_RETRY),
            retry_at: Instant::now(),
        }
    }

    async fn look(&mut self) {
        self.hold(Verb::List, [(*self.pods).clone()].into()).await;
        let (mut pods, mut wanted, mut themselves) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let summary = |pod: Pod| (needs::of_pod(&pod), needs::itself(&pod), pod.metadata.uid);
        let Some((listed, subscription)) = self.stored(Verb::List, self.pods.clone(), summary).await else { return };
        for (needs, itself, uid) in listed {
            themselves.extend(itself);
            pods.insert(uid);
            wanted.extend(needs.into_iter().map(|need| need.scope));
        }
        if !pods.is_empty() {
            // The kubelet reads some things, such as its CSINode, only when it starts.
            let grants = self.upstream.replica.catalog().grants.clone();
            grants.iter().filter(|((caller, _), _)| *caller == Caller::Kubelet).for_each(|(_, grant)| grant.read.set());
        }
        self.forget_tokens(pods, subscription).await;
        // Pods name claims, claims name volumes, and volumes name Secrets.
        for _ in 0..3 {
            self.hold(Verb::Get, wanted.clone()).await;
            for scope in std::mem::take(&mut wanted) {
                if scope.resource.is_core(CLAIMS) || scope.resource.is_core(VOLUMES) {
                    let found =
                        self.stored(Verb::Get, scope.into(), |it: Dependency| needs::of_storage(&it.spec)).await;
                    wanted.extend(found.into_iter().flat_map(|(needs, _)| needs).flatten().map(|need| need.scope));
                }
            }
        }
        // The kubelet gets a pod before it patches its status, and patches nothing if that fails.
        self.hold(Verb::Get, themselves).await;
    }

    async fn hold(&mut self, verb: Verb, scopes: BTreeSet<Scope>) {
        let (replica, catalog) = (&self.upstream.replica, self.upstream.replica.catalog());
        let is_held = |scope: &Scope| catalog.follows(&Caller::Kubelet, verb, scope);
        let missing: Vec<_> = scopes.into_iter().filter(|it| !is_held(it) && !self.failed.contains(it)).collect();
        let ask = |scope: Scope| async move {
            replica.hold(Caller::Kubelet, verb, scope.clone().into()).await.err().map(|_| scope)
        };
        let failed: Vec<_> = futures::stream::iter(missing).map(ask).buffer_unordered(AT_ONCE).collect().await;
        self.failed.extend(failed.into_iter().flatten());
    }

    /// The `summary` of each object that is stored of a scope, and their subscription. `None` if that is not all of it.
    async fn stored<K: DeserializeOwned + 'static, T: Send + 'static>(
        &self,
        verb: Verb,
        scope: Arc<Scope>,
        summary: fn(K) -> T,
    ) -> Option<(Vec<T>, SubscriptionId)> {
        let replica = self.upstream.replica.clone();
        let read_all = move || {
            let cursor = stored::open(&replica, verb, scope)?;
            let summaries = stored::collect(&cursor, |json| serde_json::from_slice(json).map(summary)).ok()?;
            Some((summaries, cursor.subscription.id))
        };
        self.upstream.replica.read(read_all).await
    }

    async fn forget_tokens(&mut self, mut pods: BTreeSet<String>, subscription: SubscriptionId) {
        // An update keeps pods that the cluster no longer has.
        pods.extend(self.view.latest().iter().flat_map(|it| &it.uids).cloned());
        let mut gone = &self.seen - &pods;
        // A token's pod that the replica has never shown may be on its way to it.
        let owners: BTreeSet<_> =
            self.upstream.replica.catalog().issued.values().map(|reply| reply.pod.clone()).collect();
        let unknown = &(&owners - &pods) - &gone;
        self.seen = pods;
        if !unknown.is_empty() {
            let need = Need::Barrier { subscription, version: 0 };
            let scope = self.pods.clone();
            let ask = Ask { need, caller: Caller::Kubelet, credential: Credential::KUBELET, verb: Verb::List, scope };
            let is_current = matches!(self.upstream.replica.ask(ask).await, Outcome::Passed(..));
            let uid = |pod: Pod| pod.metadata.uid;
            if is_current && let Some((present, _)) = self.stored(Verb::List, self.pods.clone(), uid).await {
                gone.extend(&unknown - &present.into_iter().collect());
            } else {
                self.failed.insert((*self.pods).clone());
            }
        }
        if !gone.is_empty() {
            self.upstream.replica.carry_out(Command::ForgetTokensOfPods(gone)).await;
        }
    }
}
