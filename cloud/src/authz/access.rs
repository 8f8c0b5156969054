//! Finds out what a caller may read: from a review that answers for many if there is one, and else from its own.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use holdfast_proto::api::json;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Failure, Verb};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::grant::Verdicts;
use super::review::{self, Attributes, Verdict};
use super::wider::{self, ANY_NAME, Questions};
use crate::apiserver::{Actor, ApiServer, Identity};
use crate::coalescer::{Coalescer, Need, Urgency};

/// These keep a fleet that reconnects from flooding the apiserver.
const CONCURRENT_REVIEWS: usize = 32;

/// When a review may answer for others.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Sharing {
    /// Unless the cluster has an authorization webhook, which could deny one edge what it allows the rest
    Auto,
    Always,
    Never,
}

/// How often access is checked again.
#[derive(Debug, Clone, Copy)]
pub struct Recheck(pub Duration);

impl Recheck {
    /// How old a shared answer may be at a recheck.
    fn leeway(self) -> Duration {
        self.0 / 20
    }

    /// Gives the time between two rechecks. It is shorter than the interval by the leeway, so that a revocation still
    /// arrives within the interval.
    pub fn period(self) -> Duration {
        self.0 - self.leeway()
    }

    /// Gives what a recheck that begins now needs of a shared answer.
    pub fn need(self) -> Need {
        Need::within(self.leeway(), Urgency::Renewal)
    }
}

/// The caller whose access is in question, and which shared answers will do for it.
pub struct Asker<'a> {
    pub actor: &'a Actor,
    pub need: Need,
    /// Those of its edge, if that has enough scopes for a caller's reviews to answer for each other.
    pub own_questions: Option<&'a Questions>,
}

/// The hub's access reviews, which it limits in number and shares where it may.
pub struct Access {
    api: ApiServer,
    pub recheck: Recheck,
    sharing: Sharing,
    reviews: Semaphore,
    /// For those that barriers need, or that many wait for. They do not queue behind a fleet's own.
    pressing_reviews: Arc<Semaphore>,
    /// An edge that has nothing but what all edges have.
    any_edge: Actor,
    of_any_edge: Questions,
    has_only_rules: Coalescer<bool>,
}

impl Access {
    /// Sets up the reviews for edges whose service accounts are in `edges_namespace`.
    pub fn new(api: ApiServer, edges_namespace: &str, sharing: Sharing, recheck: Recheck) -> Self {
        let any_edge = Actor::Edge(Arc::new(Identity::new(edges_namespace, &ANY_NAME, false)));
        let (reviews, pressing_reviews) =
            (Semaphore::new(CONCURRENT_REVIEWS), Semaphore::new(CONCURRENT_REVIEWS).into());
        let (of_any_edge, has_only_rules) = Default::default();
        Self { api, recheck, sharing, reviews, pressing_reviews, any_edge, of_any_edge, has_only_rules }
    }

    /// Finds out the caller's verbs on the scope. `known` is one that it was just seen to have, and `granted` those of
    /// its grant.
    pub async fn verbs(
        &self,
        asker: &Asker<'_>,
        scope: &Scope,
        known: Option<Verb>,
        granted: &[Verb],
    ) -> Result<Verdicts, Failure> {
        let settled = Verb::ALL
            .map(async |verb| (known == Some(verb) || self.is_included(asker, scope, verb).await).then_some(verb));
        let allowed: Vec<_> = futures::future::join_all(settled).await.into_iter().flatten().collect();
        if allowed.len() == Verb::ALL.len() {
            return Ok(Verdicts { allowed, undecided: Vec::new() });
        }
        let review = || self.review_the_rest(asker.actor, scope, &allowed);
        let verdicts = Box::pin(self.api.confirmed(review)).await?;
        // An apiserver that is starting denies everything, so a loss is confirmed.
        let at_stake = if granted.is_empty() { &Verb::ALL } else { granted };
        if known.is_none() && at_stake.iter().any(|verb| !verdicts.allowed.contains(verb)) {
            Box::pin(self.api.ready()).await?;
            return Box::pin(review()).await;
        }
        Ok(verdicts)
    }

    /// Whether a kubelet's grant of all verbs can be renewed as it is, until its next recheck. The Node authorizer decides
    /// by a node's name, so no review is shared. That of a watch will do, since a watch reveals all that the others do.
    pub async fn renews_kubelet(&self, asker: &Asker<'_>, scope: &Scope, granted: &[Verb]) -> bool {
        if !matches!(asker.actor, Actor::Kubelet(_)) || granted != Verb::ALL {
            return false;
        }
        let _turn = self.reviews.acquire().await;
        matches!(review::ask(&self.api, asker.actor, &Attributes::of(scope, Verb::Watch)).await, Ok(Verdict::Allowed))
    }

    /// Whether the caller has the verb on the scope. Anything but a clear yes is a no.
    pub async fn allows(&self, asker: &Asker<'_>, scope: &Scope, verb: Verb) -> bool {
        self.is_included(asker, scope, verb).await
            || matches!(self.review(asker.actor, Attributes::of(scope, verb)).await, Ok(Verdict::Allowed))
    }

    fn review(&self, actor: &Actor, attributes: Attributes) -> impl Future<Output = Result<Verdict, Failure>> + use<> {
        let (api, turns, actor) = (self.api.clone(), self.pressing_reviews.clone(), actor.clone());
        async move {
            let _turn = turns.acquire().await;
            review::ask(&api, &actor, &attributes).await
        }
    }

    async fn review_the_rest(&self, actor: &Actor, scope: &Scope, allowed: &[Verb]) -> Result<Verdicts, Failure> {
        let _turn = self.reviews.acquire().await;
        let mut verdicts = Verdicts::default();
        for verb in Verb::ALL {
            let verdict = match allowed.contains(&verb) {
                true => Verdict::Allowed,
                false => review::ask(&self.api, actor, &Attributes::of(scope, verb)).await?,
            };
            match verdict {
                Verdict::Allowed => verdicts.allowed.push(verb),
                Verdict::Undecided(why) => verdicts.undecided.push((verb, why)),
                Verdict::Denied => {}
            }
        }
        Ok(verdicts)
    }

    /// Reviews one permit of an edge's caller. A no may come from an apiserver that is starting, so the edge confirms it.
    pub async fn check_permit(&self, actor: &Actor, need: Need, attributes: Attributes) -> Result<Verdict, Failure> {
        if self.is_allowed_to_many(&Asker { actor, need, own_questions: None }, || [attributes.clone()]).await {
            return Ok(Verdict::Allowed);
        }
        let _turn = self.reviews.acquire().await;
        review::send(&self.api, actor, &attributes).await
    }

    /// Whether a review that answers for many allows the read.
    async fn is_included(&self, asker: &Asker<'_>, scope: &Scope, verb: Verb) -> bool {
        self.is_allowed_to_many(asker, || wider::including(scope, verb)).await
    }

    /// Whether one of the `candidates` is worth a shared review, and is allowed.
    async fn is_allowed_to_many<I: IntoIterator<Item = Attributes>>(
        &self,
        asker: &Asker<'_>,
        candidates: impl Fn() -> I,
    ) -> bool {
        let group = matches!(asker.actor, Actor::Edge(_)).then_some((&self.any_edge, &self.of_any_edge));
        let own = asker.own_questions.map(|questions| (asker.actor, questions));
        for (actor, questions) in [group, own].into_iter().flatten() {
            for attributes in candidates() {
                let Some(question) = questions.worth_asking(actor, &attributes, Instant::now()) else { continue };
                if !self.may_share().await {
                    return false;
                }
                let review = || {
                    let question = question.clone();
                    self.review(actor, attributes.clone()).map(move |verdict| {
                        if matches!(verdict, Ok(Verdict::Denied)) {
                            question.note_denial();
                        }
                        matches!(verdict, Ok(Verdict::Allowed))
                    })
                };
                if question.coalescer.ask(asker.need, review).await {
                    return true;
                }
            }
        }
        false
    }

    async fn may_share(&self) -> bool {
        let need = Need::within(self.recheck.leeway(), Urgency::ReadWaits);
        match self.sharing {
            Sharing::Auto => {
                self.has_only_rules.ask(need, || has_only_rules(self.api.clone(), self.any_edge.clone())).await
            }
            Sharing::Always => true,
            Sharing::Never => false,
        }
    }
}

/// A webhook cannot list its rules, so with one the list is incomplete.
async fn has_only_rules(api: ApiServer, actor: Actor) -> bool {
    let path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
    let reply = api.post(&actor, path, r#"{"spec":{"namespace":"default"}}"#.into()).await;
    reply.is_ok_and(|reply| json::scalar(&reply, "status.incomplete").as_deref() == Some("false"))
}
