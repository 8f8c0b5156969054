//! Scopes: which objects a read is about, and when one scope covers another.

use std::fmt;
use std::ops::Bound;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::api::fields::{self, FieldSelector, Term};
use crate::api::labels::LabelSelector;
use crate::api::object::{self, Header};
pub use crate::api::resource::Resource;
use crate::api::selectable;

/// The longest scope, as text.
pub const MAX_SCOPE: usize = 16 << 10;

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

/// A set of objects: a resource, one namespace or all, and selectors.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    pub resource: Resource,
    pub namespace: Option<String>,
    pub labels: LabelSelector,
    pub fields: FieldSelector,
}

/// Whether `text` can name an object in a path.
pub fn is_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '%'])
}

impl Scope {
    /// Makes the scope of all objects of a resource, in one namespace or in all.
    pub fn all(resource: Resource, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(Into::into);
        Self { resource, namespace, labels: LabelSelector::default(), fields: FieldSelector::default() }
    }

    /// Narrows the scope to the objects called `name`.
    pub fn named(mut self, name: &str) -> Self {
        self.fields.0.insert(Term::is(fields::NAME, name));
        self
    }

    /// Gives the name that every object in the scope has, if a selector demands one.
    pub fn name(&self) -> Option<&str> {
        self.fields.required(fields::NAME)
    }

    /// Gives the name, if this is the scope of a get.
    pub fn single(&self) -> Option<&str> {
        self.name().filter(|name| self.labels.is_empty() && self.fields.0.len() == 1 && is_segment(name))
    }

    /// Whether it has a label selector or a field selector.
    pub fn has_selectors(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// Gives the terms that only the apiserver can evaluate.
    pub fn opaque(&self) -> impl Iterator<Item = &Term> {
        let can_evaluate = |term: &Term| {
            [fields::NAME, fields::NAMESPACE].contains(&term.field.as_str())
                || selectable::fields_of(&self.resource).iter().any(|field| field.name == term.field)
        };
        self.fields.0.iter().filter(move |term| !can_evaluate(term))
    }

    /// Whether the object is in the scope, given that it meets the opaque terms.
    pub fn matches(&self, header: &Header) -> bool {
        let holds = |term: &Term| header.fields().all(|(field, value)| field != term.field || term.accepts(value));
        self.namespace.as_ref().is_none_or(|namespace| *namespace == header.metadata.namespace)
            && self.labels.matches(&header.metadata.labels)
            && self.fields.0.iter().all(holds)
    }

    /// Whether resource and namespace include those of `other`.
    pub fn surrounds(&self, other: &Scope) -> bool {
        self.resource == other.resource && (self.namespace.is_none() || self.namespace == other.namespace)
    }

    /// Whether filtering this scope's objects with [`Scope::matches`] is sure to give those of `narrower`.
    pub fn covers(&self, narrower: &Scope) -> bool {
        self.surrounds(narrower)
            && self.labels.covers(&narrower.labels)
            && self.fields.0.is_subset(&narrower.fields.0)
            && narrower.opaque().all(|term| self.fields.0.contains(term))
    }

    /// Whether the object that `single` names could be in this scope.
    pub fn may_hold(&self, single: &Scope) -> bool {
        self.surrounds(single) && self.name().is_none_or(|name| single.name() == Some(name))
    }

    /// Gives the one key that the scope can hold, if there is only one.
    pub fn key(&self, namespaced: bool) -> Option<String> {
        let namespace = if namespaced { self.namespace.as_deref()? } else { "" };
        Some(object::key(namespace, self.name()?))
    }

    /// Gives the range of keys that objects in the scope can have.
    pub fn key_range(&self, namespaced: bool) -> (Bound<String>, Bound<String>) {
        match (self.key(namespaced), &self.namespace) {
            (Some(key), _) => (Bound::Included(key.clone()), Bound::Included(key)),
            // '0' follows '/'.
            (None, Some(namespace)) => {
                (Bound::Included(format!("{namespace}/")), Bound::Excluded(format!("{namespace}0")))
            }
            (None, None) => (Bound::Unbounded, Bound::Unbounded),
        }
    }

    fn collection_path(&self) -> String {
        let prefix = self.resource.prefix();
        let plural = &self.resource.plural;
        match &self.namespace {
            Some(namespace) => format!("{prefix}/namespaces/{}/{plural}", utf8_percent_encode(namespace, SEGMENT)),
            None => format!("{prefix}/{plural}"),
        }
    }

    /// Gives the path of the object `name` in the scope's resource and namespace.
    pub fn object_path(&self, name: &str) -> String {
        format!("{}/{}", self.collection_path(), utf8_percent_encode(name, SEGMENT))
    }

    /// Gives the path and query that list the scope. Empty options are left out.
    pub fn list_target(&self, options: &[(&str, &str)]) -> String {
        let (labels, fields) = (self.labels.to_string(), self.fields.to_string());
        let selectors = [("labelSelector", labels.as_str()), ("fieldSelector", fields.as_str())];
        let pairs = selectors.iter().chain(options).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        format!("{}?{query}", self.collection_path())
    }
}

/// In kubectl's words.
impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.resource)?;
        if let Some(namespace) = &self.namespace {
            write!(f, " -n {}", namespace.escape_debug())?;
        }
        if !self.labels.is_empty() {
            write!(f, " -l '{}'", self.labels)?;
        }
        if !self.fields.is_empty() {
            write!(f, " --field-selector '{}'", self.fields.to_string().escape_debug())?;
        }
        Ok(())
    }
}
