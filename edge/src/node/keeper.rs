//! Keeps what this node's pods need to start, for as long as they exist, and forgets their tokens afterwards.

use std::collections::BTreeSet;
use std::iter::Peekable;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Verb};
use serde_json::Value;

use super::needs::{self, CLAIMS, VOLUMES};
use super::stored;
use crate::auth::Caller;
use crate::link::Link;
use crate::replica::input::{Ask, Command, Need, Outcome};
use crate::replica::{Catalog, Replica};
use crate::store::rows::SubscriptionId;

/// The Node authorizer learns of a pod a moment after the edge does, so the first retry comes soon.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Also how often all is asked for again, so that none of it lapses.
const LAST_RETRY: Duration = Duration::from_secs(600);
const AT_ONCE: usize = 8;

pub struct Keeper {
    replica: Replica,
    link: Link,
    pods: Arc<Scope>,
    /// The UIDs of the pods at the last look.
    seen: BTreeSet<String>,
    /// What could not be followed since the last retry.
    failed: BTreeSet<Scope>,
}

/// Changes with anything that the keeper goes by.
fn fingerprint(catalog: &Catalog) -> (u64, usize, usize) {
    let matters = |scope: &Scope| ["pods", CLAIMS, VOLUMES].iter().any(|plural| scope.resource.is_core(plural));
    let digests = catalog.subscriptions.values().filter(|it| matters(&it.scope)).map(|it| it.head.digest);
    let grants = catalog.grants.keys().filter(|(caller, _)| *caller == Caller::Kubelet);
    (digests.fold(0, u64::wrapping_add), grants.count(), catalog.issued.len())
}

fn retries() -> Peekable<impl Iterator<Item = Duration>> {
    let backoff = ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_max_delay(LAST_RETRY);
    backoff.without_max_times().build().peekable()
}

fn uid(pod: &Value) -> Option<String> {
    pod["metadata"]["uid"].as_str().map(String::from)
}

impl Keeper {
    pub fn new(node_name: &str, replica: Replica, link: Link) -> Self {
        Self { replica, link, pods: stored::pods_of(node_name).into(), seen: BTreeSet::new(), failed: BTreeSet::new() }
    }

    pub async fn run(mut self) {
        let mut changes = self.replica.changes();
        let mut pauses = retries();
        loop {
            self.link.established().await;
            let before @ (_, grants, issued) = fingerprint(&self.replica.catalog());
            let failures = self.failed.len();
            // A device without a kubelet has no right to ask.
            if grants + issued > 0 {
                self.look().await;
            }
            let wait = pauses.peek().copied().filter(|_| !self.failed.is_empty()).unwrap_or(LAST_RETRY);
            let changed = changes.wait_for(|catalog| fingerprint(catalog) != before);
            match tokio::time::timeout(wait, changed).await.map(|changed| changed.is_ok()) {
                Ok(false) => return,
                Ok(true) if self.failed.len() > failures => pauses = retries(),
                Ok(true) => {}
                Err(_) if self.failed.is_empty() => pauses = retries(),
                Err(_) => {
                    pauses.next();
                    self.failed.clear();
                }
            }
        }
    }

    async fn look(&mut self) {
        self.hold(Verb::List, [(*self.pods).clone()].into()).await;
        let (mut pods, mut wanted, mut themselves) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let summary = |pod: Value| (uid(&pod), needs::of(&pod), needs::itself(&pod));
        let Some((listed, subscription)) = self.stored(Verb::List, self.pods.clone(), summary).await else { return };
        for (uid, needs, itself) in listed {
            themselves.extend(itself);
            pods.extend(uid);
            wanted.extend(needs);
        }
        if !pods.is_empty() {
            // The kubelet reads some things, such as its CSINode, only when it starts.
            let grants = self.replica.catalog().grants.clone();
            grants.iter().filter(|((caller, _), _)| *caller == Caller::Kubelet).for_each(|(_, grant)| grant.read.set());
        }
        self.forget_tokens(pods, subscription).await;
        // Pods name claims, claims name volumes, and volumes name Secrets.
        for _ in 0..3 {
            self.hold(Verb::Get, wanted.clone()).await;
            for scope in std::mem::take(&mut wanted) {
                if scope.resource.is_core(CLAIMS) || scope.resource.is_core(VOLUMES) {
                    let found = self.stored(Verb::Get, scope.into(), |object| needs::of(&object)).await;
                    wanted.extend(found.into_iter().flat_map(|(needs, _)| needs).flatten());
                }
            }
        }
        // The kubelet gets a pod before it patches its status, and patches nothing if that fails.
        self.hold(Verb::Get, themselves).await;
    }

    async fn hold(&mut self, verb: Verb, scopes: BTreeSet<Scope>) {
        let (replica, catalog) = (&self.replica, self.replica.catalog());
        let is_held = |scope: &Scope| {
            catalog.allows(&Caller::Kubelet, verb, scope) && catalog.covering(scope).any(|it| it.is_followed())
        };
        let missing: Vec<_> = scopes.into_iter().filter(|it| !is_held(it) && !self.failed.contains(it)).collect();
        let ask = |scope: Scope| async move {
            replica.hold(Caller::Kubelet, verb, scope.clone().into()).await.err().map(|_| scope)
        };
        let failed: Vec<_> = futures::stream::iter(missing).map(ask).buffer_unordered(AT_ONCE).collect().await;
        self.failed.extend(failed.into_iter().flatten());
    }

    /// The `summary` of each object that is stored of a scope, and their subscription. `None` if that is not all of it.
    async fn stored<T: Send + 'static>(
        &self,
        verb: Verb,
        scope: Arc<Scope>,
        summary: fn(Value) -> T,
    ) -> Option<(Vec<T>, SubscriptionId)> {
        let replica = self.replica.clone();
        let read_all = move || {
            let (cursor, mut summaries) = (stored::open(&replica, verb, scope)?, Vec::new());
            stored::each(&cursor, |json| serde_json::from_slice(json).map(|it| summaries.push(summary(it)))).ok()?;
            Some((summaries, cursor.subscription.id))
        };
        self.replica.read(read_all).await
    }

    async fn forget_tokens(&mut self, pods: BTreeSet<String>, subscription: SubscriptionId) {
        let mut gone = &self.seen - &pods;
        // A token's pod that the replica has never shown may be on its way to it.
        let owners: BTreeSet<_> = self.replica.catalog().issued.values().map(|reply| reply.pod.clone()).collect();
        let unknown = &(&owners - &pods) - &gone;
        self.seen = pods;
        if !unknown.is_empty() {
            let need = Need::Barrier { subscription, version: 0 };
            let scope = self.pods.clone();
            let ask = Ask { need, caller: Caller::Kubelet, credential: Credential::KUBELET, verb: Verb::List, scope };
            let is_current = matches!(self.replica.ask(ask).await, Outcome::Passed(..));
            if is_current && let Some((present, _)) = self.stored(Verb::List, self.pods.clone(), |pod| uid(&pod)).await
            {
                gone.extend(&unknown - &present.into_iter().flatten().collect());
            } else {
                self.failed.insert((*self.pods).clone());
            }
        }
        if !gone.is_empty() {
            self.replica.carry_out(Command::ForgetBoundTo(gone)).await;
        }
    }
}
