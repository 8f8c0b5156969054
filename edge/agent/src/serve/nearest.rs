//! For a read that is refused offline: the nearest one that would work.

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::Catalog;
use holdfast_replica::auth::Caller;

/// A read that a caller's grant and a complete subscription cover.
struct CoveredRead<'a> {
    scope: &'a Scope,
    verbs: &'a [Verb],
    is_namespaced: bool,
}

impl CoveredRead<'_> {
    /// The greater, the nearer.
    fn nearness(&self, verb: Verb, wanted: &Scope) -> impl Ord + use<> {
        let scope = self.scope;
        let namespaces_meet =
            scope.namespace.is_none() || wanted.namespace.is_none() || scope.namespace == wanted.namespace;
        let shares_name = scope.name().is_some() && scope.name() == wanted.name();
        let shares_labels = !scope.labels.is_empty() && scope.labels.covers(&wanted.labels);
        let breadth = (scope.name().is_none(), !scope.has_selectors());
        (namespaces_meet, shares_name, shares_labels, breadth, self.verbs.contains(&verb))
    }

    fn command(&self, wanted: &Scope) -> String {
        let Scope { resource, namespace, labels, fields } = self.scope;
        let mut words = vec![match resource.version == wanted.resource.version {
            true => format!("kubectl get {resource}"),
            false => format!("kubectl get {}.{}.{}", resource.plural, resource.version, resource.group),
        }];
        let name = self.scope.single().filter(|_| self.verbs.contains(&Verb::Get));
        let name = name.filter(|_| namespace.is_some() || !self.is_namespaced);
        words.extend(name.map(quote));
        match namespace {
            Some(namespace) => words.push(format!("-n {}", quote(namespace))),
            None if self.is_namespaced => words.push("-A".into()),
            None => {}
        }
        if !labels.is_empty() {
            words.push(format!("-l {}", quote(&labels.to_string())));
        }
        if name.is_none() && !fields.is_empty() {
            words.push(format!("--field-selector {}", quote(&fields.to_string())));
        }
        words.join(" ")
    }
}

/// A person will paste it into a shell.
fn quote(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=,:".contains(c)) {
        true => word.into(),
        false => shlex::try_quote(word).unwrap_or_default().into(),
    }
}

/// Gives the nearest read that works offline, as a kubectl command. It is of the same resource, and tells the caller
/// nothing of what others may read.
pub fn nearest(catalog: &Catalog, caller: &Caller, verb: Verb, wanted: &Scope) -> Option<String> {
    let is_same_resource = |scope: &Scope| {
        scope.resource.group == wanted.resource.group && scope.resource.plural == wanted.resource.plural
    };
    let granted = catalog.grants.iter().filter(|((holder, scope), _)| holder == caller && is_same_resource(scope));
    let held = granted.filter_map(|((_, scope), grant)| {
        let is_namespaced = catalog.covering(scope).find(|it| it.is_complete())?.kinds.namespaced;
        let is_get = scope.single().is_some() && grant.verbs.contains(&Verb::Get);
        (is_get || grant.verbs.contains(&Verb::List)).then_some(CoveredRead {
            scope,
            verbs: &grant.verbs,
            is_namespaced,
        })
    });
    held.max_by_key(|it| it.nearness(verb, wanted)).map(|it| it.command(wanted))
}
