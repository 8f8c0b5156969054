//! Keeps what this node's pods need to start, for as long as they exist, and forgets their tokens afterwards.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use holdfast_proto::fields::Term;
use holdfast_proto::scope::{Resource, Scope};
use holdfast_proto::wire::{Credential, Verb};
use serde_json::Value;

use super::needs::{self, CLAIMS, VOLUMES};
use crate::link::Link;
use crate::replica::cursor::Cursor;
use crate::replica::input::{Ask, Keep, Need, Outcome};
use crate::replica::read::{Freshness, Read, Step};
use crate::replica::{Caller, Catalog, Replica};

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

impl Keeper {
    pub fn new(node_name: &str, replica: Replica, link: Link) -> Self {
        let mut pods = Scope::all(Resource::new("", "v1", "pods"), None);
        pods.fields.0.insert(Term::is("spec.nodeName", node_name));
        Self { replica, link, pods: pods.into(), seen: BTreeSet::new(), failed: BTreeSet::new() }
    }

    pub async fn run(mut self) {
        let mut changes = self.replica.changes();
        let mut pause = FIRST_RETRY;
        loop {
            self.link.established().await;
            let before @ (_, grants, issued) = fingerprint(&self.replica.catalog());
            let failures = self.failed.len();
            // A device without a kubelet has no right to ask.
            if grants + issued > 0 {
                self.look().await;
            }
            let wait = if self.failed.is_empty() { LAST_RETRY } else { pause };
            let changed = changes.wait_for(|catalog| fingerprint(catalog) != before);
            match tokio::time::timeout(wait, changed).await.map(|changed| changed.is_ok()) {
                Ok(false) => return,
                Ok(true) if self.failed.len() > failures => pause = FIRST_RETRY,
                Ok(true) => {}
                Err(_) => {
                    pause = if self.failed.is_empty() { FIRST_RETRY } else { (pause * 2).min(LAST_RETRY) };
                    self.failed.clear();
                }
            }
        }
    }

    async fn look(&mut self) {
        self.hold(Verb::List, [(*self.pods).clone()].into()).await;
        let (mut pods, mut wanted) = (BTreeSet::new(), BTreeSet::new());
        let listed = self.each(Verb::List, &self.pods, |pod| {
            pods.extend(pod["metadata"]["uid"].as_str().map(String::from));
            wanted.extend(needs::of(&pod));
        });
        let Some(cursor) = listed else { return };
        if !pods.is_empty() {
            // The kubelet reads some things, such as its CSINode, only when it starts.
            let grants = self.replica.catalog().grants.clone();
            grants.iter().filter(|((caller, _), _)| *caller == Caller::Kubelet).for_each(|(_, grant)| grant.read.set());
        }
        self.forget_tokens(pods, &cursor).await;
        // Pods name claims, claims name volumes, and volumes name Secrets.
        for _ in 0..3 {
            self.hold(Verb::Get, wanted.clone()).await;
            for scope in std::mem::take(&mut wanted) {
                if scope.resource.is_core(CLAIMS) || scope.resource.is_core(VOLUMES) {
                    self.each(Verb::Get, &scope.into(), |object| wanted.extend(needs::of(&object)));
                }
            }
        }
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

    /// Reads what is stored of a scope. `None` if that is not all of it.
    fn each(&self, verb: Verb, scope: &Arc<Scope>, mut visit: impl FnMut(Value)) -> Option<Cursor> {
        let mut read = Read::new(Caller::Kubelet, Credential::KUBELET, verb, scope.clone(), Freshness::AtLeast(0));
        read.offline = Some(String::new());
        let Step::Serve(served) = read.step(&self.replica.catalog(), &self.replica.reader) else { return None };
        let mut scan = served.cursor.scan(None, None).ok()?;
        while !scan.done {
            let listed = served.cursor.list(&mut scan, |record| {
                visit(serde_json::from_slice(record.json).map_err(holdfast_proto::Malformed::from)?);
                Ok(())
            });
            listed.ok()?;
        }
        Some(served.cursor)
    }

    async fn forget_tokens(&mut self, pods: BTreeSet<String>, cursor: &Cursor) {
        let mut gone = &self.seen - &pods;
        // A token's pod that the replica has never shown may be on its way to it.
        let owners: BTreeSet<_> = self.replica.catalog().issued.values().map(|reply| reply.pod.clone()).collect();
        let mut unknown = &(&owners - &pods) - &gone;
        self.seen = pods;
        if !unknown.is_empty() {
            let need = Need::Barrier { subscription: cursor.subscription.id, version: 0 };
            let scope = self.pods.clone();
            let ask = Ask { need, caller: Caller::Kubelet, credential: Credential::KUBELET, verb: Verb::List, scope };
            let is_current = matches!(self.replica.ask(ask).await, Outcome::Passed(..));
            let present = |pod: Value| _ = unknown.remove(pod["metadata"]["uid"].as_str().unwrap_or_default());
            if is_current && self.each(Verb::List, &self.pods, present).is_some() {
                gone.append(&mut unknown);
            } else {
                self.failed.insert((*self.pods).clone());
            }
        }
        if !gone.is_empty() {
            self.replica.keep(Keep::ForgetPods(gone)).await;
        }
    }
}
