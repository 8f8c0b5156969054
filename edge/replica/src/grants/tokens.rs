//! The bearer tokens that the edge accepts offline, and those that it has seen issued.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_proto::wire::Credential;

use crate::auth::{self, Caller, Issued, Token, TokenHash};
use crate::catalog::{self, Catalog};

/// Of those that are bound to one pod. Its previous token stays in use for a while after a renewal, and it may have
/// two.
const PER_BINDING: usize = 4;
const PER_ACCOUNT: usize = 1024;
const MAX_TOKENS: usize = 2048;

/// The accepted tokens, and the stored replies to TokenRequests.
#[derive(Default)]
pub struct Tokens {
    accepted: Arc<BTreeMap<TokenHash, Token>>,
    /// By the hash of their request.
    issued: Arc<BTreeMap<[u8; 32], Issued>>,
    /// See [`Catalog::held_pods`].
    held_pods: Arc<BTreeSet<String>>,
    has_changed: bool,
}

impl Tokens {
    /// Starts from the tokens of a stored catalog.
    pub(super) fn new(stored: &Catalog) -> Self {
        Self { accepted: stored.tokens.clone(), issued: stored.issued.clone(), ..Self::default() }
    }

    /// Gives the tokens that the apiserver has accepted.
    pub fn accepted(&self) -> Arc<BTreeMap<TokenHash, Token>> {
        self.accepted.clone()
    }

    /// Gives the replies to TokenRequests, by the hash of their request.
    pub fn issued(&self) -> Arc<BTreeMap<[u8; 32], Issued>> {
        self.issued.clone()
    }

    /// Gives the credential to act as the caller with while it has no request open.
    pub fn credential(&self, caller: &Caller) -> Option<Credential> {
        catalog::credential(&self.accepted, &self.held_pods, caller)
    }

    /// Whether the caller has a token, if only that of a held pod.
    pub(super) fn has_any(&self, caller: &Caller) -> bool {
        catalog::has_token(&self.accepted, caller)
    }

    /// Gives the UIDs of the held pods.
    pub fn held_pods(&self) -> Arc<BTreeSet<String>> {
        self.held_pods.clone()
    }

    /// Takes these pods, and no others, for held.
    pub fn hold_pods(&mut self, uids: BTreeSet<String>) {
        self.held_pods = uids.into();
        self.has_changed = true;
    }

    /// Whether the accepted tokens may have changed since the last call.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    fn edit(&mut self) -> &mut BTreeMap<TokenHash, Token> {
        self.has_changed = true;
        Arc::make_mut(&mut self.accepted)
    }

    /// Adds a token as the newest, unless it is known. The oldest go if that passes a limit.
    pub(super) fn add(&mut self, mut token: Token) {
        let hash = auth::hash_of(&token.token);
        if self.accepted.get(&hash).is_some_and(|known| known.account == token.account) {
            return;
        }
        token.serial = self.accepted.values().map(|it| it.serial + 1).max().unwrap_or_default();
        self.edit().insert(hash, token.clone());
        if !token.pod.is_empty() {
            self.keep_newest(PER_BINDING, |it| it.account == token.account && it.pod == token.pod);
        }
        self.keep_newest(PER_ACCOUNT, |it| it.account == token.account);
        self.keep_newest(MAX_TOKENS, |_| true);
    }

    fn keep_newest(&mut self, count: usize, among: impl Fn(&Token) -> bool) {
        let mut serials: Vec<_> = self.accepted.values().filter(|it| among(it)).map(|it| it.serial).collect();
        serials.sort_unstable();
        if let Some(&oldest_kept) = serials.iter().rev().nth(count - 1) {
            self.edit().retain(|_, it| it.serial >= oldest_kept || !among(it));
        }
    }

    /// Stops accepting a token, unless it is a held pod's.
    pub fn retire(&mut self, hash: &TokenHash) {
        if self.accepted.get(hash).is_some_and(|token| !self.held_pods.contains(&token.pod)) {
            self.edit().remove(hash);
        }
    }

    /// Keeps the reply to a TokenRequest if there is room. `None` forgets it, for a request that is now refused.
    pub fn set_issued(&mut self, request: [u8; 32], reply: Option<Issued>) {
        let has_room = self.issued.len() < MAX_TOKENS || self.issued.contains_key(&request);
        let issued = Arc::make_mut(&mut self.issued);
        match reply {
            Some(reply) if has_room => _ = issued.insert(request, reply),
            Some(_) => tracing::warn!("{MAX_TOKENS} tokens are stored, the limit; a pod will not start offline"),
            None => _ = issued.remove(&request),
        }
    }

    /// Forgets the tokens and the replies that are bound to the pods with these UIDs.
    pub fn forget_of_pods(&mut self, uids: &BTreeSet<String>) {
        Arc::make_mut(&mut self.issued).retain(|_, reply| !uids.contains(&reply.pod));
        self.edit().retain(|_, token| token.pod.is_empty() || !uids.contains(&token.pod));
    }
}
