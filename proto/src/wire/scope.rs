//! Scopes as they cross the link.

use crate::api::labels::is_subdomain;
use crate::api::scope::{MAX_SCOPE, Resource, Scope, is_segment};
use crate::api::status::Status;
use crate::{Malformed, malformed, wire};

impl Scope {
    /// Whether a caller with these verbs on the scope may see all that is in it.
    pub fn is_revealed_by(&self, verbs: &[wire::Verb]) -> bool {
        verbs.iter().any(|&verb| verb != wire::Verb::Get || self.single().is_some())
    }
}

impl From<&Scope> for wire::Scope {
    fn from(scope: &Scope) -> Self {
        Self {
            group: scope.resource.group.clone(),
            version: scope.resource.version.clone(),
            resource: scope.resource.plural.clone(),
            namespace: scope.namespace.clone().unwrap_or_default(),
            labels: scope.labels.to_string(),
            fields: scope.fields.to_string(),
        }
    }
}

impl TryFrom<wire::Scope> for Scope {
    type Error = Malformed;

    fn try_from(scope: wire::Scope) -> Result<Self, Malformed> {
        if prost::Message::encoded_len(&scope) > MAX_SCOPE {
            return Err(malformed!("the selectors are longer than {MAX_SCOPE} bytes"));
        }
        let wire::Scope { group, version, resource, namespace, labels, fields } = scope;
        // The apiserver reads these two as verbs, not as resources.
        let is_plural = is_subdomain(&resource) && !["watch", "proxy"].contains(&resource.as_str());
        if !((group.is_empty() || is_subdomain(&group)) && is_subdomain(&version) && is_plural) {
            return Err(malformed!("{group:?}, {version:?} and {resource:?} do not name a resource"));
        }
        if !namespace.is_empty() && !is_segment(&namespace) {
            return Err(malformed!("{namespace:?} cannot be a namespace"));
        }
        Ok(Self {
            resource: Resource { group, version, plural: resource },
            namespace: Some(namespace).filter(|namespace| !namespace.is_empty()),
            labels: labels.parse()?,
            fields: fields.parse()?,
        })
    }
}

impl wire::Scope {
    /// Reads a scope that a peer has sent. One that is malformed gets a 400.
    pub fn parse(self) -> Result<Scope, wire::Failure> {
        self.try_into().map_err(|Malformed(why)| wire::Failure::answer(Status::bad_request(why)))
    }
}
