//! What a path asks for.

use holdfast_proto::api::scope::Resource;
use percent_encoding::percent_decode_str;

use crate::serve::documents::Document;
use crate::serve::source::ObjectsPath;

/// What a path leads to.
#[derive(Debug, PartialEq)]
pub enum Route {
    Health,
    /// The edge's own.
    Metrics,
    Status,
    Discovery(Document),
    OpenApi,
    Objects(ObjectsPath),
    /// Of one object, in any group.
    Subresource(ObjectsPath, String),
    /// Only the apiserver can answer it.
    Other,
}

/// Reads a path as the apiserver does. Also gives whether it ends in more than one slash.
pub fn route(path: &str) -> (Route, bool) {
    let Ok(decoded) = percent_decode_str(path).decode_utf8() else { return (Route::Other, false) };
    let trimmed = decoded.trim_end_matches('/');
    match route_decoded(trimmed) {
        // Its names go into other paths, so only their plain spelling is taken.
        Route::Subresource(..) if trimmed != path => (Route::Other, false),
        route => (route, decoded.ends_with("//")),
    }
}

fn route_decoded(path: &str) -> Route {
    let segments: Vec<_> = path.split('/').skip(1).collect();
    if !path.starts_with('/') || segments.iter().any(|segment| matches!(*segment, "" | "." | "..")) {
        return Route::Other;
    }
    let document = |about: Option<(&str, Option<&str>)>| {
        Route::Discovery(Document {
            path: path.into(),
            about: about.map(|(group, version)| (group.into(), version.map(Into::into))),
        })
    };
    match segments[..] {
        ["healthz" | "livez" | "readyz"] => Route::Health,
        ["metrics"] => Route::Metrics,
        ["holdfast", "status"] => Route::Status,
        ["version" | "api" | "apis"] => document(None),
        ["api", version] => document(Some(("", Some(version)))),
        ["apis", group] => document(Some((group, None))),
        ["apis", group, version] => document(Some((group, Some(version)))),
        ["openapi", ..] => Route::OpenApi,
        ["api", version, ref rest @ ..] => objects("", version, rest),
        ["apis", group, version, ref rest @ ..] => objects(group, version, rest),
        _ => Route::Other,
    }
}

fn objects(group: &str, version: &str, segments: &[&str]) -> Route {
    let (watch, segments) = match segments {
        ["watch", rest @ ..] => (true, rest),
        all => (false, all),
    };
    let path = |namespace: Option<&str>, plural, name: Option<&str>| ObjectsPath {
        resource: Resource::new(group, version, plural),
        namespace: namespace.map(Into::into),
        name: name.map(Into::into),
        watch,
    };
    match *segments {
        ["namespaces", _, "status" | "finalize", ..] | ["proxy", ..] => Route::Other,
        ["namespaces", namespace, plural] => Route::Objects(path(Some(namespace), plural, None)),
        ["namespaces", namespace, plural, name] => Route::Objects(path(Some(namespace), plural, Some(name))),
        ["namespaces", namespace, plural, name, subresource] if !watch => {
            Route::Subresource(path(Some(namespace), plural, Some(name)), subresource.into())
        }
        [plural, name, subresource] if !watch => Route::Subresource(path(None, plural, Some(name)), subresource.into()),
        [plural] => Route::Objects(path(None, plural, None)),
        [plural, name] => Route::Objects(path(None, plural, Some(name))),
        _ => Route::Other,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::api::{accept, options};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_parsed_read_stays_inside_its_path(
            path in "/(api/v1|apis/g/v)(/(watch|namespaces|jobs|a|%2[eEfF5]|\\.\\.|\\PC{0,3})){0,5}",
            query in "((watch|limit|continue|resourceVersion|labelSelector|fieldSelector|timeoutSeconds)=(\\PC{0,6}|[0-9]{1,21})&){0,3}",
            accept in "(application/json|\\*/\\*|\\PC{0,5})(;(as|q|v|g)=\\PC{0,4}){0,3}",
        ) {
            let _ = accept::negotiate(&accept, Default::default());
            if let Route::Objects(objects) = route(&path).0 && let Ok(request) = options::parse(&objects, &options::Query::new(&query), "", 34) {
                let target = request.scope.list_target(&[]);
                let Route::Objects(again) = route(target.split('?').next().unwrap()).0 else { panic!("{target}") };
                prop_assert_eq!((again.resource, again.namespace), (objects.resource, objects.namespace));
            }
        }
    }
}
