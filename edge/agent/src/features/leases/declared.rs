//! Which leases are local: `--local-lease`.

use std::fmt;
use std::str::FromStr;

use holdfast_proto::api::fields::{NAME, NAMESPACE};
use holdfast_proto::api::labels::check_subdomain;
use holdfast_proto::api::scope::Scope;

/// A lease, or a namespace of leases, that is declared to be local.
#[derive(Debug, Clone, PartialEq)]
pub struct Declared {
    pub namespace: String,
    /// `None` for all of the namespace.
    pub name: Option<String>,
}

/// What one flag or variable gives.
#[derive(Debug, Clone)]
pub struct DeclaredList(pub Vec<Declared>);

/// Where the leases of a scope are.
#[derive(Debug, PartialEq)]
pub enum Place<'a> {
    Cluster,
    Device,
    /// With a declaration that it takes in.
    Both(&'a Declared),
}

impl FromStr for Declared {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (namespace, name) = text.split_once('/').ok_or("write it as NAMESPACE/NAME or NAMESPACE/*")?;
        check_subdomain(namespace).map_err(|why| format!("{namespace:?} is no namespace: {why}"))?;
        if namespace.contains('.') || namespace.len() > 63 {
            return Err(format!("{namespace:?} is no namespace: it has a '.', or over 63 characters"));
        }
        if namespace == "kube-node-lease" {
            return Err("a node's own lease cannot be local: the cluster would take the node for dead".into());
        }
        let name = (name != "*").then_some(name);
        name.map_or(Ok(()), check_subdomain).map_err(|why| format!("{text:?} names no lease: {why}"))?;
        Ok(Self { namespace: namespace.into(), name: name.map(Into::into) })
    }
}

impl FromStr for DeclaredList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = text.split([',', ';']).flat_map(str::split_whitespace);
        words.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Declared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name.as_deref().unwrap_or("*"))
    }
}

impl Declared {
    /// Whether it makes this lease local.
    pub fn includes(&self, namespace: &str, name: &str) -> bool {
        self.namespace == namespace && self.name.as_ref().is_none_or(|own| own == name)
    }

    fn has_all_of(&self, scope: &Scope) -> bool {
        scope.namespace.as_deref().or(scope.fields.required(NAMESPACE)) == Some(&self.namespace)
            && self.name.as_deref().is_none_or(|name| scope.name() == Some(name))
    }

    fn may_be_in(&self, scope: &Scope) -> bool {
        let accepts = |field, value| scope.fields.0.iter().all(|term| term.field != field || term.accepts(value));
        scope.namespace.as_ref().is_none_or(|namespace| *namespace == self.namespace)
            && accepts(NAMESPACE, &self.namespace)
            && self.name.as_deref().is_none_or(|name| accepts(NAME, name))
    }
}

/// Says where the leases of a scope are.
pub fn place<'a>(declared: &'a [Declared], scope: &Scope) -> Place<'a> {
    match declared.iter().find(|it| it.may_be_in(scope)) {
        _ if declared.iter().any(|it| it.has_all_of(scope)) => Place::Device,
        Some(included) => Place::Both(included),
        None => Place::Cluster,
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::object::Header;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::features::leases::resource;

    #[test]
    fn a_mistake_is_named() {
        for (text, part) in [
            ("scheduler", "NAMESPACE/NAME"),
            ("*/a", "no namespace"),
            ("a.b/c", "no namespace"),
            ("a/b*", "names no lease"),
            ("a/", "empty"),
            ("a/b,kube-node-lease/*", "own lease"),
        ] {
            assert!(text.parse::<DeclaredList>().unwrap_err().contains(part), "{text}");
        }
        assert_eq!("a/b; c/*\r\n".parse::<DeclaredList>().unwrap().0.len(), 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_scope_that_is_answered_in_one_place_has_no_lease_in_the_other(
            declared in "([ab]/[xy*],){0,3}",
            namespace in prop::option::of("[abc]"),
            fields in "(metadata\\.(namespace!?=[abc]|name!?=[xyz]),){0,3}",
        ) {
            let declared = declared.parse::<DeclaredList>().unwrap().0;
            let scope = Scope { fields: fields.parse().unwrap(), ..Scope::all(resource(), namespace.as_deref()) };
            for (namespace, name) in ["a", "b", "c"].into_iter().flat_map(|it| ["x", "y", "z"].map(|name| (it, name))) {
                let json = format!(r#"{{"metadata":{{"namespace":"{namespace}","name":"{name}"}}}}"#);
                if scope.matches(&Header::parse(&scope.resource, json.as_bytes()).unwrap()) {
                    let is_local = declared.iter().any(|it| it.includes(namespace, name));
                    prop_assert_ne!(place(&declared, &scope), if is_local { Place::Cluster } else { Place::Device });
                }
            }
        }
    }
}
