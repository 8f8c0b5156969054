//! Where the answer to a get, list or watch is to come from, as far as the request alone says.

use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Reply;
use holdfast_replica::Catalog;
use holdfast_replica::discovery::{Discovery, Lookup};

use crate::pin::is_never_replicated;

/// What the path of a read names.
#[derive(Debug, PartialEq)]
pub struct ObjectsPath {
    pub resource: Resource,
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// It is one of the old `/watch/` paths.
    pub watch: bool,
}

/// Who is to answer a read.
#[derive(Debug, PartialEq)]
pub enum Choice<T> {
    Replica(T),
    /// With the answer to give if it cannot be reached, where there is a better one than 503.
    Apiserver {
        offline: Option<Reply>,
    },
    Refuse(Status),
}

/// Decides who is to answer a read. `parsed` is the read, or what is wrong with its options.
pub fn choose<T: AsRef<Scope>>(catalog: &Catalog, path: &ObjectsPath, parsed: Result<T, Status>) -> Choice<T> {
    let discovery = &catalog.discovery;
    // Only a pin makes the edge follow such a scope.
    let is_pinned = |scope: &Scope| catalog.covering(scope).any(|it| it.is_complete());
    let no_such_path = || Some(no_such_path(discovery, &path.resource.group));
    let lookup = discovery.look_up(&path.resource);
    if let Lookup::Found(described) = lookup {
        let is_misplaced = if described.namespaced {
            path.namespace.is_none() && path.name.is_some()
        } else {
            path.namespace.is_some()
        };
        if is_misplaced || !described.watchable {
            return Choice::Apiserver { offline: no_such_path().filter(|_| is_misplaced) };
        }
    }
    match parsed {
        Ok(read) if is_never_replicated(read.as_ref()) && !is_pinned(read.as_ref()) => {
            Choice::Apiserver { offline: None }
        }
        Ok(read) => Choice::Replica(read),
        Err(_) if matches!(lookup, Lookup::Absent) => Choice::Apiserver { offline: no_such_path() },
        // A client that takes no JSON should learn of it before the day that the link is down.
        Err(status) if status.code == 406 && !is_never_replicated(&Scope::all(path.resource.clone(), None)) => {
            Choice::Refuse(status)
        }
        // The apiserver authorises first, and has its own words for the error.
        Err(status) => Choice::Apiserver { offline: Some(status.into()) },
    }
}

/// Gives the apiserver's 404 for a path in `group` that leads nowhere. Its built-in groups answer with a `Status`.
pub fn no_such_path(discovery: &Discovery, group: &str) -> Reply {
    let is_built_in =
        (!group.contains('.') || group.ends_with(".k8s.io")) && discovery.lists(group, None) == Some(true);
    if is_built_in {
        Status::new(404, "NotFound", "the server could not find the requested resource")
            .with_details(Default::default())
            .into()
    } else {
        Reply::text(404, "404 page not found\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(group: &str, plural: &str, fault: Option<Status>) -> Choice<Box<Scope>> {
        let resource = Resource::new(group, "v1", plural);
        let parsed = fault.map_or_else(|| Ok(Scope::all(resource.clone(), None).into()), Err);
        choose(&Catalog::default(), &ObjectsPath { resource, namespace: None, name: None, watch: false }, parsed)
    }

    #[test]
    fn only_a_sound_read_of_what_is_replicated_goes_to_the_replica() {
        let (invalid, not_json) = (Status::bad_request("no"), Status::new(406, "NotAcceptable", "no"));
        assert!(matches!(choice("", "secrets", None), Choice::Replica(_)));
        assert_eq!(choice("coordination.k8s.io", "leases", None), Choice::Apiserver { offline: None });
        assert_eq!(choice("", "secrets", Some(invalid.clone())), Choice::Apiserver { offline: Some(invalid.into()) });
        assert_eq!(choice("", "secrets", Some(not_json.clone())), Choice::Refuse(not_json.clone()));
        assert!(matches!(choice("coordination.k8s.io", "leases", Some(not_json)), Choice::Apiserver { .. }));
    }
}
