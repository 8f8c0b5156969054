//! What the edge would let a caller do now, without its link. Access reviews are answered from this.

use std::sync::Arc;

use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::reading::read::Read;
use holdfast_replica::{Catalog, Replica};

use super::feature::Feature;
use crate::authz::Attributes;

/// The API group of reviews.
pub const AUTHORIZATION: &str = "authorization.k8s.io";
/// The resource that asks whether its caller may do one thing.
pub const ACCESS_REVIEWS: &str = "selfsubjectaccessreviews";
/// The resource that asks for all that its caller may do in a namespace.
pub const RULES_REVIEWS: &str = "selfsubjectrulesreviews";

/// A review has no selectors, so a grant with any but a name is no right.
fn of_grants(catalog: &Catalog, caller: &Caller) -> Vec<Attributes> {
    let is_plain = |scope: &Scope| !scope.has_selectors() || scope.single().is_some();
    let is_held = |scope: &Scope| catalog.covering(scope).any(|it| it.is_complete());
    let grants =
        catalog.grants.iter().filter(|((holder, scope), _)| holder == caller && is_plain(scope) && is_held(scope));
    let rights = grants.flat_map(|((_, scope), grant)| {
        let (namespace, name) = (scope.namespace.as_deref().unwrap_or_default(), scope.name().unwrap_or_default());
        grant.verbs.iter().map(move |verb| Attributes::new(verb.name(), &scope.resource, namespace, name))
    });
    rights.collect()
}

/// Lists what a caller's grants allow, and what each feature does.
pub fn rights_of(catalog: &Catalog, features: &[Arc<dyn Feature>], caller: &Caller) -> Vec<Attributes> {
    let mut rights = of_grants(catalog, caller);
    for feature in features {
        feature.add_rights(caller, &mut rights);
    }
    for reviews in [ACCESS_REVIEWS, RULES_REVIEWS] {
        rights.push(Attributes::new("create", &Resource::new(AUTHORIZATION, "v1", reviews), "", ""));
    }
    rights
}

/// Whether `asked` is a get that the replica would answer for the caller. A scope with selectors answers a get of an
/// object that it holds.
pub async fn may_get(replica: &Replica, caller: &Caller, asked: &Attributes) -> bool {
    if asked.verb != Verb::Get.name() || asked.name.is_empty() || !asked.subresource.is_empty() {
        return false;
    }
    let (caller, asked, for_reader) = (caller.clone(), asked.clone(), replica.clone());
    let look = move || {
        let catalog = for_reader.catalog();
        let is_of_it = |resource: &Resource| resource.group == asked.group && resource.plural == asked.resource;
        catalog.subscriptions.values().find(|it| is_of_it(&it.scope.resource) && it.is_complete()).is_some_and(|it| {
            let namespace = it.kinds.namespaced.then_some(&*asked.namespace);
            let scope = Scope::all(it.scope.resource.clone(), namespace).named(&asked.name);
            Read::stored(caller, Verb::Get, scope.into(), &catalog, &for_reader.reader).is_some()
        })
    };
    replica.read(look).await
}
