//! What the edge would let a caller do now, without its link. Access reviews are answered from this.

use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::Verb;

use super::Local;
use super::events::Group;
use super::leases::{self, Declared};
use crate::auth::Caller;
use crate::authz::review::Attributes;
use crate::replica::reading::read::Read;
use crate::replica::{Catalog, Replica};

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

/// The part of a permit that is for a local lease.
fn within(permit: &Attributes, Declared { namespace, name }: &Declared) -> Option<Attributes> {
    let name = match name {
        // A create is authorised without a name.
        Some(name) if permit.verb != "create" => name,
        _ => &permit.name,
    };
    let narrowed = Attributes { namespace: namespace.clone(), name: name.clone(), ..permit.clone() };
    permit.covers(&narrowed).then_some(narrowed)
}

impl Local {
    pub fn rights_of(&self, caller: &Caller) -> Vec<Attributes> {
        let mut rights = of_grants(&self.authorizer.upstream.replica.catalog(), caller);
        for permit in self.authorizer.permits.read().of(caller).map(|permit| &permit.attributes) {
            if permit.resource == leases::resource().plural {
                rights.extend(self.leases.declared.iter().filter_map(|declared| within(permit, declared)));
            } else {
                rights.push(permit.clone());
            }
        }
        let list_events = |group: Group, namespace: &str| Attributes::new("list", &group.resource(), namespace, "");
        rights.extend((*caller == Caller::Kubelet).then(|| list_events(Group::Core, "")));
        // Both groups have the same Events, and those that wait are shown in either.
        let of_core = rights.iter().filter(|right| **right == list_events(Group::Core, &right.namespace));
        rights.extend(of_core.map(|right| list_events(Group::Events, &right.namespace)).collect::<Vec<_>>());
        for reviews in ["selfsubjectaccessreviews", "selfsubjectrulesreviews"] {
            rights.push(Attributes::new("create", &Resource::new("authorization.k8s.io", "v1", reviews), "", ""));
        }
        rights
    }
}

/// A scope with selectors answers a get of an object that it holds.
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
