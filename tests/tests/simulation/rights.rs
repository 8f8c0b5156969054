//! Who may read what in the simulated cluster, at every moment that there has been.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use holdfast_cloud::authz::grant::Verdicts;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Verb};

/// Neither its rights nor its token ever change.
pub const STEADY: &str = "steady";
/// Its tokens come and go.
pub const TILL: &str = "till";
pub const EDGES: [&str; 2] = ["edge 0", "edge 1"];

/// Counts the changes of rights.
pub type Epoch = usize;

#[derive(Debug, Clone, PartialEq)]
struct Role {
    verbs: Vec<Verb>,
    /// As `resourceNames`.
    only: Option<&'static str>,
}

#[derive(Clone)]
struct Moment {
    roles: BTreeMap<&'static str, Role>,
    /// The numbers of the till's valid tokens.
    tokens: BTreeSet<u32>,
}

pub struct Rights {
    history: Vec<Moment>,
    last_token: u32,
    /// No authorizer can decide on it at the moment.
    pub undecided: Option<Verb>,
}

fn all_roles() -> BTreeMap<&'static str, Role> {
    [STEADY, TILL, EDGES[0], EDGES[1]].map(|user| (user, Role { verbs: Verb::ALL.into(), only: None })).into()
}

pub fn token(user: &str, number: u32) -> Credential {
    Credential::bearer(format!("{user} {number}"))
}

impl Moment {
    fn user(&self, edge: &'static str, credential: &Credential) -> Result<&'static str, Failure> {
        match credential.token().map(|token| token.split_once(' ').unwrap()) {
            None => Ok(edge),
            Some((STEADY, _)) => Ok(STEADY),
            Some((_, number)) if self.tokens.contains(&number.parse().unwrap()) => Ok(TILL),
            Some(_) => Err(Failure::answer(Status::unauthorized())),
        }
    }

    fn allows(&self, user: &str, verb: Verb, scope: &Scope) -> bool {
        let Role { verbs, only } = &self.roles[user];
        verbs.contains(&verb) && only.is_none_or(|name| scope.name() == Some(name))
    }
}

impl Rights {
    pub fn new() -> Self {
        Self { history: vec![Moment { roles: all_roles(), tokens: [1].into() }], last_token: 1, undecided: None }
    }

    pub fn epoch(&self) -> Epoch {
        self.history.len() - 1
    }

    fn now(&self) -> &Moment {
        &self.history[self.epoch()]
    }

    pub fn change(&mut self, random: &mut Rng) {
        let mut next = self.now().clone();
        let user = random.choice([TILL, TILL, EDGES[0], EDGES[1]]).unwrap();
        match random.u8(..8) {
            0 => _ = next.tokens.pop_first(),
            1 => {
                self.last_token += 1;
                next.tokens.insert(self.last_token);
            }
            2..=4 => next.roles = all_roles(),
            _ => {
                let verbs = Verb::ALL.into_iter().filter(|_| random.u8(..3) > 0).collect();
                next.roles.insert(user, Role { verbs, only: (random.u8(..4) == 0).then_some("a") });
            }
        }
        self.history.push(next);
    }

    pub fn allow_all(&mut self) {
        self.last_token += 1;
        self.history.push(Moment { roles: all_roles(), tokens: [self.last_token].into() });
    }

    pub fn deny_all(&mut self) {
        let mut next = self.now().clone();
        next.roles.values_mut().for_each(|role| role.verbs.clear());
        self.history.push(next);
    }

    pub fn newest_token(&self) -> Credential {
        token(TILL, self.last_token)
    }

    /// Now and then one that is no longer valid.
    pub fn draw_token(&self, random: &mut Rng) -> Credential {
        token(TILL, self.last_token.saturating_sub(random.u32(..4) / 3).max(1))
    }

    pub fn valid_tokens(&self) -> Vec<Credential> {
        self.now().tokens.iter().map(|&number| token(TILL, number)).collect()
    }

    /// Whom the apiserver takes a credential for, when it comes through `edge`.
    pub fn user(&self, edge: &'static str, credential: &Credential) -> Result<&'static str, Failure> {
        self.now().user(edge, credential)
    }

    /// The apiserver's verdict on a read.
    pub fn authorize(
        &self,
        edge: &'static str,
        credential: &Credential,
        verb: Verb,
        scope: &Scope,
    ) -> Result<(), Failure> {
        let is_allowed = self.now().allows(self.user(edge, credential)?, verb, scope);
        is_allowed.then_some(()).ok_or_else(|| Failure::answer(Status::forbidden("it may not")))
    }

    pub fn review(
        &self,
        edge: &'static str,
        credential: &Credential,
        scope: &Scope,
        known: Option<Verb>,
    ) -> Result<Verdicts, Failure> {
        let (user, mut verdicts) = (self.user(edge, credential)?, Verdicts::default());
        for verb in Verb::ALL {
            if known != Some(verb) && self.undecided == Some(verb) {
                verdicts.undecided.push((verb, Failure::unavailable("no authorizer can decide")));
            } else if known == Some(verb) || self.now().allows(user, verb, scope) {
                verdicts.allowed.push(verb);
            }
        }
        Ok(verdicts)
    }

    /// Whether the apiserver would have allowed the read at some moment from `from` on.
    pub fn has_allowed(
        &self,
        from: Epoch,
        edge: &'static str,
        credential: &Credential,
        verb: Verb,
        scope: &Scope,
    ) -> bool {
        self.history[from..].iter().any(|it| it.user(edge, credential).is_ok_and(|user| it.allows(user, verb, scope)))
    }

    /// Whether the credential has been valid, and its owner has had the right. An account's tokens share its grants.
    pub fn has_ever_allowed(&self, edge: &'static str, credential: &Credential, verb: Verb, scope: &Scope) -> bool {
        let user = self.history.iter().find_map(|it| it.user(edge, credential).ok());
        user.is_some_and(|user| self.history.iter().any(|it| it.allows(user, verb, scope)))
    }
}
