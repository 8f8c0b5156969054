//! Who may read what. A grant comes from the cloud's approval alone, and every way in which one goes is in this file:
//!
//! - [`Grants::heed`]: the apiserver has refused its caller.
//! - [`Grants::approve`]: a later approval has fewer verbs.
//! - [`Grants::withdraw_scope`]: its resource is gone, or its selector is not valid.
//! - [`Grants::add_token`]: nobody could check it for a while.
//! - [`Grants::make_room`] and [`Grants::pass_hour`]: it is not used.
//! - [`Grants::erase`]: the edge was revoked.
//!
//! `disk/withdrawals.rs` makes these last through a restart while the database cannot be written.

pub mod room;
mod tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::{Credential, Failure, Verb};

use self::tokens::Tokens;
use super::catalog::{self, Catalog, Grant, GrantKey, Holds, Mark};
use crate::auth::{self, Caller, Token};

/// Of connected time without a reader.
const LAPSE_HOURS: u32 = 7 * 24;

/// The apiserver's verdict on a caller.
pub struct Refusal<'a> {
    pub caller: &'a Caller,
    pub credential: &'a Credential,
    /// Of the read that was refused. `None` if it is about all of the scope.
    pub verb: Option<Verb>,
    pub scope: &'a Arc<Scope>,
    pub why: &'a Failure,
}

/// What the open Applications must act on.
pub enum Withdrawal {
    /// These are gone, and a renewal that is under way must not bring them back.
    Gone(BTreeSet<GrantKey>),
    /// The caller's grants, or those for one resource, may be gone too. Asking again finds out.
    InDoubt(Caller, Option<Resource>),
}

/// All grants and tokens as they are now, on disk or not.
pub struct Grants {
    pub tokens: Tokens,
    grants: Arc<BTreeMap<GrantKey, Grant>>,
    holds: Holds,
    has_changed: bool,
    withdrawals: Vec<Withdrawal>,
}

impl Grants {
    /// Starts from the grants and tokens of a stored catalog.
    pub fn new(stored: &Catalog) -> Self {
        let (tokens, grants, holds) = (Tokens::new(stored), stored.grants.clone(), stored.holds.clone());
        Self { tokens, grants, holds, has_changed: false, withdrawals: Vec::new() }
    }

    /// Gives all grants.
    pub fn all(&self) -> &Arc<BTreeMap<GrantKey, Grant>> {
        &self.grants
    }

    /// Gives the scopes that are held.
    pub fn holds(&self) -> Holds {
        self.holds.clone()
    }

    /// Whether a grant allows the read. Also notes that the grants are in use.
    pub fn allows(&self, caller: &Caller, verb: Verb, scope: &Scope) -> bool {
        catalog::allows(&self.grants, caller, verb, scope)
    }

    /// Whether a grant or a token has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed) | self.tokens.take_changed()
    }

    /// Gives the withdrawals since the last call.
    pub fn take_withdrawals(&mut self) -> Vec<Withdrawal> {
        std::mem::take(&mut self.withdrawals)
    }

    /// It makes a new catalog and a write, so call it only for a real change.
    fn edit(&mut self) -> &mut BTreeMap<GrantKey, Grant> {
        self.has_changed = true;
        Arc::make_mut(&mut self.grants)
    }

    /// Gives the caller these verbs on the scope, and no others.
    pub fn approve(&mut self, key: GrantKey, verbs: Vec<Verb>) {
        let grant = match self.grants.get(&key) {
            Some(grant) if grant.verbs == verbs => return,
            Some(grant) => Grant { verbs, ..grant.clone() },
            None => {
                let read = Mark::default();
                read.set();
                Grant { verbs, idle_hours: 0, read }
            }
        };
        self.edit().insert(key, grant);
    }

    /// Acts on a 401 or a 403: retires the token, or withdraws the grants that allowed the read.
    pub fn heed(&mut self, &Refusal { caller, credential, verb, scope, why }: &Refusal<'_>) {
        match (why.code(), credential.token(), verb) {
            // The account may have other tokens, and its rights may well be the same.
            (401, Some(token), _) => self.tokens.retire(&auth::hash_of(token)),
            (401 | 403, _, None) => self.withdraw([(caller.clone(), scope.clone())].into()),
            (401 | 403, _, Some(verb)) => {
                let allowing = catalog::grants_for(&self.grants, caller, verb, scope);
                let keys: BTreeSet<_> = allowing.map(|(key, _)| key.clone()).collect();
                if !keys.is_empty() {
                    self.withdraw(keys);
                    self.withdrawals.push(Withdrawal::InDoubt(caller.clone(), Some(scope.resource.clone())));
                }
            }
            _ => {}
        }
    }

    /// Withdraws the grants of exactly this scope from all callers.
    pub fn withdraw_scope(&mut self, scope: &Arc<Scope>) {
        self.withdraw(self.grants.keys().filter(|(_, granted)| granted == scope).cloned().collect());
    }

    /// Adds a token that the apiserver has accepted. While a caller has no token, nobody can ask whether its grants
    /// still hold. So with its first token they allow nothing until they have been renewed. Their objects stay, which
    /// makes that quick. A held pod goes on with the grants as they are.
    pub fn add_token(&mut self, token: Token) {
        let caller = token.caller();
        let was_unchecked = !self.tokens.has_any(&caller) && !self.tokens.held_pods().contains(&token.pod);
        if was_unchecked && self.grants.keys().any(|(holder, _)| *holder == caller) {
            for (_, grant) in self.edit().iter_mut().filter(|((holder, _), _)| *holder == caller) {
                grant.verbs.clear();
            }
            self.withdrawals.push(Withdrawal::InDoubt(caller, None));
        }
        self.tokens.add(token);
    }

    /// Withdraws a grant to make room for another. `least` is what [`room::find`] has named.
    pub fn make_room(&mut self, least: GrantKey) {
        tracing::debug!(scope = %least.1, "a scope makes room for another");
        self.withdraw([least].into());
    }

    /// Counts an hour of connected time, and lets grants lapse that have long been idle. `read` has the scopes whose
    /// subscriptions were read in it.
    pub fn pass_hour(&mut self, read: &BTreeSet<Arc<Scope>>) {
        let (holds, mut lapsed) = (self.holds(), BTreeSet::new());
        for (key @ (caller, scope), grant) in self.edit() {
            let is_used = grant.read.take() || read.contains(scope) || holds.any_within(scope, |it| it == caller);
            grant.idle_hours = if is_used { 0 } else { grant.idle_hours + 1 };
            if grant.idle_hours >= LAPSE_HOURS {
                tracing::info!(%scope, "a scope has lapsed");
                lapsed.insert(key.clone());
            }
        }
        self.withdraw(lapsed);
    }

    /// Forgets all grants and tokens.
    pub fn erase(&mut self) {
        self.edit().clear();
        self.tokens = Tokens::default();
    }

    fn withdraw(&mut self, keys: BTreeSet<GrantKey>) {
        if keys.iter().any(|key| self.grants.contains_key(key)) {
            self.edit().retain(|key, _| !keys.contains(key));
            self.withdrawals.push(Withdrawal::Gone(keys));
        }
    }
}
