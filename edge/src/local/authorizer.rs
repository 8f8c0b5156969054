//! Asks the apiserver for permits, keeps them, and asks again as often as the hub checks grants.

use std::sync::Arc;

use futures::future::join_all;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Reply};

use super::kept::{Kept, Unwritten};
use super::permits::{Permit, Permits};
use crate::auth::Caller;
use crate::serve::access::{self, Attributes};
use crate::serve::upstream::Upstream;

/// A caller, with what it has shown.
#[derive(Clone)]
pub struct Asker {
    pub caller: Caller,
    pub credential: Credential,
}

#[derive(Clone)]
pub struct Authorizer {
    pub upstream: Upstream,
    pub permits: Arc<Kept<Permits>>,
}

impl Authorizer {
    pub fn allows(&self, caller: &Caller, attributes: &Attributes) -> bool {
        self.permits.read().allows(caller, attributes)
    }

    /// A permit spares the link. On a first yes it learns of the other `verbs` too: a program that has only ever
    /// stood by must be able to take over offline.
    pub async fn authorize(&self, asker: &Asker, attributes: &Attributes, verbs: &'static [&str]) -> Result<(), Reply> {
        if self.allows(&asker.caller, attributes) {
            return Ok(());
        }
        let Attributes { verb, group, version, resource, namespace, name, .. } = attributes;
        let resource = Resource::new(group, version, resource);
        match access::review(&self.upstream, &asker.credential, attributes).await {
            Ok(true) => {}
            Ok(false) => {
                let why = format!("is forbidden: the cluster does not let this caller {verb} it in {namespace:?}");
                return Err(Status::about(&resource, name, 403, "Forbidden", &why).into());
            }
            Err(why) => {
                let lack = format!(
                    "this caller was not allowed to {verb} {resource} in {namespace:?} through this edge before"
                );
                return Err(why.explain(lack));
            }
        }
        let places = [(namespace.clone(), String::new()), (namespace.clone(), name.clone())];
        let (authorizer, asker) = (self.clone(), asker.clone());
        // On a slow link the client may give up first, and its next try should not start anew.
        let _ = tokio::spawn(async move { authorizer.learn(&asker, &resource, verbs, &places).await }).await;
        Ok(())
    }

    /// Finds, for each verb, the first of `places` where it is allowed. Each is a namespace and a name, the widest first.
    pub async fn learn(
        &self,
        asker: &Asker,
        resource: &Resource,
        verbs: &[&str],
        places: &[(String, String)],
    ) -> Result<(), Failure> {
        let widest = async |verb: &&str| {
            let mut verdicts: Vec<(Permit, bool)> = Vec::new();
            for (namespace, name) in places {
                let permit = Permit::new(&asker.caller, Attributes::new(verb, resource, namespace, name));
                if verdicts.last().is_none_or(|(last, is_allowed)| !is_allowed && *last != permit) {
                    verdicts.push((permit.clone(), self.review(&permit, &asker.credential).await?));
                }
            }
            Ok(verdicts)
        };
        let found: Vec<Result<_, Failure>> = join_all(verbs.iter().map(widest)).await;
        self.note(found.iter().flatten().flatten().cloned().collect()).await;
        found.into_iter().try_for_each(|verdicts| verdicts.map(drop))
    }

    /// The apiserver has refused what the permits allow. That may have been for another reason than RBAC.
    pub async fn doubt(&self, asker: &Asker, attributes: &Attributes) {
        let covers = |permit: &&Permit| permit.attributes.covers(attributes);
        let doubted: Vec<_> = self.permits.read().of(&asker.caller).filter(covers).cloned().collect();
        for permit in doubted {
            if self.review(&permit, &asker.credential).await == Ok(false) {
                self.note(vec![(permit, false)]).await;
            }
        }
    }

    async fn review(&self, permit: &Permit, credential: &Credential) -> Result<bool, Failure> {
        let is_held = self.permits.read().all().contains(permit);
        access::review_of(&self.upstream, credential, &permit.attributes, is_held).await
    }

    /// Resolves once the verdicts are on disk, or have failed to get there.
    pub async fn note(&self, verdicts: Vec<(Permit, bool)>) {
        let _ = self.permits.change(Unwritten::Holds, |permits| Ok((permits.note(verdicts), ()))).await;
    }

    /// `is_due` picks the permits that the apiserver is asked for. Any ends once its caller has no token left.
    pub async fn recheck(&self, is_due: impl Fn(&Attributes) -> bool) {
        let permits = self.permits.read().all().clone();
        for permit in permits {
            let holds = match self.upstream.replica.catalog().credential(&permit.caller()) {
                Some(credential) if is_due(&permit.attributes) => self.review(&permit, &credential).await != Ok(false),
                credential => credential.is_some(),
            };
            if !holds {
                self.note(vec![(permit, false)]).await;
            }
        }
        // What could not be written gets another try.
        self.note(Vec::new()).await;
    }
}
