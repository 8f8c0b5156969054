//! The bearer tokens that the edge accepts offline, and those that it hands to the kubelet.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_proto::sync::digest::sha256;

use crate::auth::{Caller, Issued, Token, TokenHash};
use crate::replica::engine::Engine;

/// A pod goes on using its previous token for a while after the kubelet has renewed it, and may mount two.
const TOKENS_PER_POD: usize = 4;
const TOKENS_PER_ACCOUNT: usize = 1024;
const MAX_TOKENS: usize = 2048;

impl Engine {
    pub(in crate::replica) fn add_token(&mut self, token: Token) {
        let hash = sha256(token.token.as_bytes());
        if self.catalog.tokens.get(&hash).is_some_and(|known| known.account == token.account) {
            return;
        }
        let caller = token.caller();
        if self.catalog.credential(&caller).is_none() {
            self.suspend(&caller);
        }
        let tokens = Arc::make_mut(&mut self.catalog.tokens);
        let serial = tokens.values().map(|it| it.serial + 1).max().unwrap_or_default();
        let (account, pod) = (token.account.clone(), token.bound_to().unwrap_or_default().to_owned());
        tokens.insert(hash, Token { serial, ..token });
        let mut keep_newest = |count: usize, among: &dyn Fn(&Token) -> bool| {
            let mut serials: Vec<_> = tokens.values().filter(|it| among(it)).map(|it| it.serial).collect();
            serials.sort_unstable();
            if let Some(&first) = serials.iter().rev().nth(count - 1) {
                tokens.retain(|_, it| it.serial >= first || !among(it));
            }
        };
        keep_newest(TOKENS_PER_POD, &|it| !pod.is_empty() && it.pod == pod && it.account == account);
        keep_newest(TOKENS_PER_ACCOUNT, &|it| it.account == account);
        keep_newest(MAX_TOKENS, &|_| true);
        self.unsettled = true;
    }

    /// Without a token, nobody could ask whether a caller's grants still hold. So they allow nothing until they have
    /// been renewed. Their objects stay, which makes that quick.
    fn suspend(&mut self, caller: &Caller) {
        if self.catalog.grants.keys().any(|(holder, _)| holder == caller) {
            let grants = Arc::make_mut(&mut self.catalog.grants).iter_mut();
            grants.filter(|((holder, _), _)| holder == caller).for_each(|(_, grant)| grant.verbs.clear());
            self.cancel_where(|application| application.caller == *caller);
        }
    }

    pub(in crate::replica) fn retire_token(&mut self, hash: &TokenHash) {
        if self.catalog.tokens.contains_key(hash) {
            Arc::make_mut(&mut self.catalog.tokens).remove(hash);
            self.unsettled = true;
        }
    }

    pub(in crate::replica) fn set_issued(&mut self, request: [u8; 32], reply: Option<Issued>) {
        let has_room = self.catalog.issued.len() < MAX_TOKENS || self.catalog.issued.contains_key(&request);
        let issued = Arc::make_mut(&mut self.catalog.issued);
        match reply {
            Some(reply) if has_room => _ = issued.insert(request, reply),
            Some(_) => tracing::warn!("{MAX_TOKENS} tokens are stored, the limit; a pod will not start offline"),
            None => _ = issued.remove(&request),
        }
    }

    pub(in crate::replica) fn forget_pods(&mut self, pods: &BTreeSet<String>) {
        Arc::make_mut(&mut self.catalog.issued).retain(|_, reply| !pods.contains(reply.bound_to()));
        Arc::make_mut(&mut self.catalog.tokens).retain(|_, token| !pods.contains(&token.pod));
        self.unsettled = true;
    }
}
