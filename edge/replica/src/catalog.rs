//! What the replica holds, and who may read it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::fields::{NAMESPACE, Term};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Kinds, Verb};

use super::discovery::Discovery;
pub use super::usage::{Hold, Holds, Mark};
use crate::auth::{Caller, Issued, Token, TokenHash, hash_of};
use crate::store::rows::{Head, State, SubscriptionId, VIEW};
use holdfast_proto::view_version::is_view_version;

/// Whether the cloud sends a subscription's changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FeedState {
    /// The link is down, or a sync is under way.
    NotYet,
    /// Changes arrive as they happen, and a barrier can pass.
    Live,
    /// No caller with a grant for it has a usable token.
    Orphaned,
}

/// The edge's stored copy of a scope. Its objects and events are in the store.
#[derive(Debug, Clone)]
pub struct Subscription {
    pub id: SubscriptionId,
    pub scope: Arc<Scope>,
    pub kinds: Arc<Kinds>,
    pub head: Head,
    pub following: FeedState,
    /// Why the cloud does not keep it current, if it has said so. `head.confirmed` then stands still.
    pub trouble: Option<Arc<str>>,
    pub read: Mark,
    /// Its rows were found to add up to its digest.
    pub audited: Mark,
}

impl Subscription {
    /// Makes a subscription that no feed has reached yet.
    pub fn new(id: SubscriptionId, scope: Scope, kinds: Kinds, head: Head) -> Self {
        let (read, audited) = Default::default();
        Self {
            id,
            scope: scope.into(),
            kinds: kinds.into(),
            head,
            following: FeedState::NotYet,
            trouble: None,
            read,
            audited,
        }
    }

    /// Whether changes in the cluster reach it, given a link that works.
    pub fn is_current(&self) -> bool {
        self.following == FeedState::Live && self.trouble.is_none()
    }

    /// Whether it holds all objects of its scope, and so may be served.
    pub fn is_complete(&self) -> bool {
        self.head.state() == State::Complete
    }

    /// Whether it is complete, and will stay current while the link is up.
    pub fn is_followed(&self) -> bool {
        self.is_complete() && self.following != FeedState::Orphaned
    }

    /// Whether it has stopped following, and another subscription has gone further with `scope`.
    pub fn is_superseded(&self, catalog: &Catalog, scope: &Scope) -> bool {
        self.following == FeedState::Orphaned
            && catalog.covering(scope).any(|it| it.is_followed() && it.head.version > self.head.version)
    }

    /// Gives the newest of the cluster's versions that it may have served.
    pub fn floor(&self) -> Version {
        let Head { version, floor, .. } = self.head;
        if is_view_version(version) { floor } else { version.max(floor) }
    }

    /// Whether it is [the view](super::view), and not a copy of what the cluster has.
    pub fn is_view(&self) -> bool {
        self.id == VIEW
    }

    /// Whether its scope includes all of `scope`. The view covers nothing.
    pub fn covers(&self, scope: &Scope) -> bool {
        !self.is_view() && self.scope.covers(scope) && self.fits(scope)
    }

    /// Whether it is a copy of exactly `scope`. The view is not.
    pub(super) fn follows_exactly(&self, scope: &Scope) -> bool {
        !self.is_view() && *self.scope == *scope
    }

    /// Whether `scope` makes sense for its resource, as far as is known. For a resource without namespaces, only the
    /// apiserver can say what a request that names one means.
    pub fn fits(&self, scope: &Scope) -> bool {
        let is_new_namespace_term = |term: &Term| term.field == NAMESPACE && !self.scope.fields.0.contains(term);
        self.kinds.namespaced
            || !self.is_complete()
            || (scope.namespace.is_none() && !scope.fields.0.iter().any(is_new_namespace_term))
    }
}

/// What a caller may read of a scope.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    /// Empty while the grant is suspended: it then only keeps its objects.
    pub verbs: Vec<Verb>,
    /// Connected time without a reader.
    pub idle_hours: u32,
    pub read: Mark,
}

/// The caller and the scope of a grant.
pub type GrantKey = (Caller, Arc<Scope>);

/// A read that the cloud has rejected, for people to see.
#[derive(Debug, Clone)]
pub struct Rejection {
    pub at: u64,
    pub scope: Arc<Scope>,
    pub code: u32,
    pub message: String,
}

/// All subscriptions and grants as of one commit. Readers go by nothing else.
#[derive(Clone, Default)]
pub struct Catalog {
    pub subscriptions: BTreeMap<SubscriptionId, Arc<Subscription>>,
    pub grants: Arc<BTreeMap<GrantKey, Grant>>,
    pub tokens: Arc<BTreeMap<TokenHash, Token>>,
    /// By the hash of their request.
    pub issued: Arc<BTreeMap<[u8; 32], Issued>>,
    /// The UIDs of the pods that go on running although the cluster has deleted them. The apiserver refuses their
    /// tokens, so those count on this device alone.
    pub held_pods: Arc<BTreeSet<String>>,
    pub discovery: Arc<Discovery>,
    /// Why the store cannot be written, if it cannot.
    pub fault: Option<Arc<str>>,
    /// The newest first.
    pub rejections: Arc<VecDeque<Rejection>>,
    pub holds: Holds,
}

impl Catalog {
    /// Gives the caller's grants that allow a read.
    pub fn grants_for<'a>(
        &'a self,
        caller: &'a Caller,
        verb: Verb,
        scope: &'a Scope,
    ) -> impl Iterator<Item = (&'a GrantKey, &'a Grant)> {
        grants_for(&self.grants, caller, verb, scope)
    }

    /// Whether a grant allows the read. Also notes that the grants are in use.
    pub fn allows(&self, caller: &Caller, verb: Verb, scope: &Scope) -> bool {
        allows(&self.grants, caller, verb, scope)
    }

    /// Whether the caller may make this read, and the replica holds its scope and keeps it current.
    pub fn follows(&self, caller: &Caller, verb: Verb, scope: &Scope) -> bool {
        self.allows(caller, verb, scope) && self.covering(scope).any(|it| it.is_followed())
    }

    /// Whether the caller has been granted any read.
    pub fn has_grants(&self, caller: &Caller) -> bool {
        self.grants.keys().any(|(holder, _)| holder == caller)
    }

    /// Gives the subscriptions that cover `scope`, complete or not.
    pub fn covering<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Arc<Subscription>> {
        self.subscriptions.values().filter(|subscription| subscription.covers(scope))
    }

    /// Gives the subscription of exactly `scope`, which is never the view.
    pub fn exactly(&self, scope: &Scope) -> Option<&Arc<Subscription>> {
        self.subscriptions.values().find(|subscription| subscription.follows_exactly(scope))
    }

    /// Gives the view and its source, if the view answers the reads of `scope`. No other subscription then does.
    pub fn view_of(&self, scope: &Scope) -> Option<(&Arc<Subscription>, &Arc<Subscription>)> {
        let view = self.subscriptions.get(&VIEW).filter(|view| view.is_complete() && view.scope.covers(scope))?;
        Some((view, self.exactly(&view.scope)?))
    }

    /// Whether a watcher at `version` may hold objects that a view has made. Its last event may have been one of the
    /// cluster's objects, so that goes for all of the cluster's versions that the view has come through.
    pub(super) fn may_be_of_view(&self, scope: &Scope, version: Version) -> bool {
        let view = self.subscriptions.get(&VIEW).filter(|view| view.scope.covers(scope));
        is_view_version(version) || view.is_some_and(|view| version <= view.floor())
    }

    /// Gives the credential to act as the caller with while it has no request open.
    pub fn credential(&self, caller: &Caller) -> Option<Credential> {
        credential(&self.tokens, &self.held_pods, caller)
    }

    /// Whether the caller has a token, if only that of a held pod. It keeps its rights for as long.
    pub fn has_token(&self, caller: &Caller) -> bool {
        has_token(&self.tokens, caller)
    }

    /// Gives the owner of the credential, if it is the token of a held pod.
    pub fn owner_if_held(&self, credential: &Credential) -> Option<Caller> {
        let token = credential.token().filter(|_| !self.held_pods.is_empty())?;
        self.tokens.get(&hash_of(token)).filter(|token| self.held_pods.contains(&token.pod)).map(Token::caller)
    }

    /// Whether the two have the same contents. It compares by identity, which is cheap and errs only towards "no".
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.subscriptions.len() == other.subscriptions.len()
            && self
                .subscriptions
                .values()
                .zip(other.subscriptions.values())
                .all(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
            && Arc::ptr_eq(&self.grants, &other.grants)
            && Arc::ptr_eq(&self.tokens, &other.tokens)
            && Arc::ptr_eq(&self.issued, &other.issued)
            && Arc::ptr_eq(&self.held_pods, &other.held_pods)
            && Arc::ptr_eq(&self.discovery, &other.discovery)
            && Arc::ptr_eq(&self.rejections, &other.rejections)
            && self.fault == other.fault
    }
}

/// Gives those of the caller's grants that allow a read.
pub(super) fn grants_for<'a>(
    grants: &'a BTreeMap<GrantKey, Grant>,
    caller: &'a Caller,
    verb: Verb,
    scope: &'a Scope,
) -> impl Iterator<Item = (&'a GrantKey, &'a Grant)> {
    grants.iter().filter(move |((holder, granted), grant)| {
        // A get is authorised without selectors.
        let covers = if verb == Verb::Get { granted.may_hold(scope) } else { granted.covers(scope) };
        covers && holder == caller && grant.verbs.contains(&verb)
    })
}

/// Whether one of `grants` allows the read. Also notes that those are in use.
pub(super) fn allows(grants: &BTreeMap<GrantKey, Grant>, caller: &Caller, verb: Verb, scope: &Scope) -> bool {
    grants_for(grants, caller, verb, scope).inspect(|(_, grant)| grant.read.set()).count() > 0
}

/// Whether the caller has a token, or needs none.
pub(super) fn has_token(tokens: &BTreeMap<TokenHash, Token>, caller: &Caller) -> bool {
    credential(tokens, &BTreeSet::new(), caller).is_some()
}

/// Gives the caller's own credential, or for an account its newest token that is no held pod's.
pub(super) fn credential(
    tokens: &BTreeMap<TokenHash, Token>,
    held_pods: &BTreeSet<String>,
    caller: &Caller,
) -> Option<Credential> {
    let Caller::Account(account) = caller else { return caller.own_credential() };
    let its_own = tokens.values().filter(|token| token.account == account.as_str() && !held_pods.contains(&token.pod));
    its_own.max_by_key(|token| token.serial).map(|newest| Credential::bearer(&*newest.token))
}
