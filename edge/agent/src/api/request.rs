//! A request as the handlers get it. Its path and its query are parsed here, once.

use holdfast_proto::wire;
use http::Method;
use http::request::Parts;

use super::options::Query;
use super::path::{self, Route};
use crate::serve::source::ObjectsPath;

/// What a request is about, as the apiserver's type of this name has it.
pub struct RequestInfo {
    pub route: Route,
    pub query: Query,
    pub is_dry_run: bool,
    is_read: bool,
}

/// A subresource of an object of the core group, such as its `status`.
pub struct Subresource<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
}

impl RequestInfo {
    /// Parses a request's path and query. What only the apiserver can make sense of gets [`Route::Other`].
    pub fn parse(method: &Method, path: &str, query: &str) -> Self {
        // The apiserver takes any number of slashes at the end. Handlers must see such a request, or it would take a
        // local lease to the cluster. The replica leaves it alone.
        let (route, has_extra_slashes) = path::route(path);
        let is_get = method == Method::GET && !has_extra_slashes;
        let is_head = method == Method::HEAD && !has_extra_slashes;
        let route = match route {
            Route::Objects(_) | Route::Subresource(..) => route,
            Route::Health | Route::Metrics | Route::Status if is_head => route,
            _ if is_get => route,
            _ => Route::Other,
        };
        let query = Query::new(query);
        Self { route, is_dry_run: query.get("dryRun").is_some(), query, is_read: is_get }
    }

    /// Gives the object or the collection that the request is for, whatever its method.
    pub fn objects(&self) -> Option<&ObjectsPath> {
        match &self.route {
            Route::Objects(path) => Some(path),
            _ => None,
        }
    }

    /// Gives what the request is for, if it is a get, a list or a watch that the replica may answer.
    pub fn read(&self) -> Option<&ObjectsPath> {
        self.objects().filter(|_| self.is_read)
    }

    /// Whether it is for all of a `v1` resource that has no namespaces, as a review is.
    pub fn is_collection(&self, group: &str, plural: &str) -> bool {
        self.objects().is_some_and(|ObjectsPath { resource, namespace, name, watch }| {
            let is_of_resource = resource.group == group && resource.version == "v1" && resource.plural == plural;
            is_of_resource && namespace.is_none() && name.is_none() && !watch
        })
    }

    /// Gives the object and the subresource that the request is for, in any group.
    pub fn subresource(&self) -> Option<(&ObjectsPath, &str)> {
        let Route::Subresource(path, subresource) = &self.route else { return None };
        Some((path, subresource))
    }

    /// Gives the subresource that the request is for, if it is one of this core resource in a namespace.
    pub fn subresource_of(&self, plural: &str) -> Option<Subresource<'_>> {
        let (path, subresource) = self.subresource()?;
        let is_of_resource = path.resource.is_core(plural) && path.resource.version == "v1";
        is_of_resource.then_some(Subresource {
            namespace: path.namespace.as_deref()?,
            name: path.name.as_deref()?,
            subresource,
        })
    }
}

/// A request whose body has been read, and whose credential has been found.
pub struct ApiRequest<'a> {
    pub head: &'a Parts,
    pub info: &'a RequestInfo,
    /// The request as it would be forwarded, with its credential.
    pub wire: wire::Request,
}

#[cfg(test)]
mod tests {
    use super::*;

    const OBJECT: &str = "/api/v1/namespaces/a/secrets/b";

    #[test]
    fn a_dry_run_is_told_by_its_parameter() {
        let is_dry_run = |query| RequestInfo::parse(&Method::PATCH, OBJECT, query).is_dry_run;
        assert!(is_dry_run("dryRun=All") && is_dry_run("a=b&dry%52un=All"));
        assert!(!is_dry_run("fieldManager=dryRun"));
    }

    #[test]
    fn handlers_see_a_path_with_extra_slashes_that_the_replica_leaves_alone() {
        for (ending, is_read) in [("", true), ("/", true), ("//", false)] {
            let info = RequestInfo::parse(&Method::GET, &format!("{OBJECT}{ending}"), "");
            assert_eq!((info.objects().is_some(), info.read().is_some()), (true, is_read), "{ending}");
        }
    }
}
