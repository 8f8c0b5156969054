//! Finds out who may send messages before anyone does. A till's first message may come in an outage, and it may never
//! have made another request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::api::scope::Resource;
use holdfast_replica::Catalog;
use holdfast_replica::auth::Caller;
use tokio::sync::watch;

use super::outbox::Outbox;
use super::request::{VERBS, right};
use super::store::Store;
use crate::authz::{Asker, Authorizer, Questions};
use crate::controller::{Action, Controller, Trigger, on_catalog, on_change, on_link};
use crate::node::site::Site;

/// A right that is given later is found after this long, or when it is first used.
const LASTS: Duration = Duration::from_secs(24 * 3600);
/// A right for one name is asked about ahead only for this many.
const MAX_NAMES: usize = 48;

/// A namespace, and a name as a path has it. The empty name stands for all.
type Place = (String, String);

/// The controller that asks about each caller's right to each exported Service.
pub struct Prefetcher {
    pub authorizer: Authorizer,
    pub outbox: Arc<Outbox>,
    pub site: watch::Receiver<Arc<Site>>,
    pub asked_at: BTreeMap<(Caller, Place), Instant>,
}

/// A pod's token is known from when the kubelet gets it.
fn callers(catalog: &Arc<Catalog>) -> BTreeSet<Caller> {
    catalog.tokens.values().map(|token| token.caller()).chain([Caller::Edge]).collect()
}

/// Gives the namespaces first, since a right there covers all names. RBAC takes a name with its port, as it is written.
fn places(site: &Site) -> Vec<Place> {
    let (mut namespaces, mut names) = (BTreeSet::new(), Vec::new());
    for (service, port) in site.ports() {
        let (namespace, name) = service.split_once('/').unwrap_or_default();
        namespaces.insert((namespace.into(), String::new()));
        let by_name = if port.name.is_empty() { name.into() } else { format!("{name}:{}", port.name) };
        names.extend([by_name, format!("{name}:{}", port.service_port)].map(|name| (namespace.into(), name)));
    }
    namespaces.into_iter().chain(names.into_iter().take(MAX_NAMES)).collect()
}

impl Prefetcher {
    async fn ask(&self, asker: &Asker, (namespace, name): &Place) -> anyhow::Result<()> {
        let is_allowed = |verb: &&str| self.authorizer.allows(&asker.caller, &right(verb, namespace, name));
        let questions = Questions {
            resource: Resource::new("", "v1", "services"),
            subresource: "proxy".into(),
            verbs: VERBS.iter().copied().filter(|verb| !is_allowed(verb)).collect(),
            places: vec![(namespace.clone(), name.clone())],
        };
        match self.authorizer.learn(asker, &questions).await {
            Err(why) if !why.is_answer() => anyhow::bail!(why.message()),
            _ if VERBS.iter().any(is_allowed) => _ = self.outbox.with_store(Store::prepare).await,
            _ => {}
        }
        Ok(())
    }
}

impl Controller for Prefetcher {
    const NAME: &str = "find out who may send messages";

    fn triggers(&self) -> Vec<Trigger> {
        let upstream = &self.authorizer.upstream;
        vec![on_link(&upstream.link), on_change(self.site.clone()), on_catalog(&upstream.replica, callers)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let upstream = self.authorizer.upstream.clone();
        if upstream.link.current_terms().is_none() {
            return Ok(Action::AwaitChange);
        }
        let (catalog, places) = (upstream.replica.catalog(), places(&self.site.borrow()));
        let callers = callers(&catalog);
        self.asked_at
            .retain(|(caller, place), at| at.elapsed() < LASTS && callers.contains(caller) && places.contains(place));
        for caller in callers {
            let Some(credential) = catalog.credential(&caller) else { continue };
            let asker = Asker { caller, credential };
            for place in &places {
                let question = (asker.caller.clone(), place.clone());
                if !self.asked_at.contains_key(&question) {
                    self.ask(&asker, place).await?;
                    self.asked_at.insert(question, Instant::now());
                }
            }
        }
        Ok(Action::Requeue(LASTS / 24))
    }
}
