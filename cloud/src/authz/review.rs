//! One access review.

use std::fmt::Display;

use holdfast_proto::api::fields::Operator;
use holdfast_proto::api::json;
use holdfast_proto::api::scope::{Scope, is_segment};
use holdfast_proto::wire::{Failure, Verb};
use serde_json::{Value, json};

use crate::apiserver::{Actor, ApiServer};

/// The outcome of an access review.
pub enum Verdict {
    Allowed,
    Denied,
    Undecided(Failure),
}

/// The body of a review.
#[derive(Clone)]
pub struct Attributes(pub String);

impl Attributes {
    /// Gives the attributes that the apiserver would derive from the read itself.
    pub fn of(scope: &Scope, verb: Verb) -> Self {
        let name = scope.name().filter(|name| is_segment(name)).unwrap_or_default();
        let inside_itself = verb == Verb::Get && scope.resource.is_core("namespaces");
        let namespace = if inside_itself { name } else { scope.namespace.as_deref().unwrap_or_default() };
        let mut attributes = without_selectors(scope, verb, namespace, name);
        if verb != Verb::Get && !scope.fields.is_empty() {
            let requirements = scope.fields.0.iter().map(|term| {
                let operator = if term.operator == Operator::Is { "In" } else { "NotIn" };
                json!({ "key": term.field, "operator": operator, "values": [term.value] })
            });
            attributes["fieldSelector"] = json!({ "requirements": requirements.collect::<Vec<_>>() });
        }
        if verb != Verb::Get && !scope.labels.is_empty() {
            attributes["labelSelector"] = json!({ "rawSelector": scope.labels.to_string() });
        }
        Self::from_json(attributes)
    }

    /// Gives the attributes for the scope's resource, in another place and without selectors.
    pub fn elsewhere(scope: &Scope, verb: Verb, namespace: &str, name: &str) -> Self {
        Self::from_json(without_selectors(scope, verb, namespace, name))
    }

    /// Takes the `resourceAttributes` as they are. The apiserver refuses what is no such JSON.
    pub fn from_json(attributes: impl Display) -> Self {
        Self(format!(r#"{{"spec":{{"resourceAttributes":{attributes}}}}}"#))
    }
}

fn without_selectors(scope: &Scope, verb: Verb, namespace: &str, name: &str) -> Value {
    json!({
        "verb": verb.name(),
        "group": scope.resource.group,
        "version": scope.resource.version,
        "resource": scope.resource.plural,
        "namespace": namespace,
        "name": name,
    })
}

/// Asks the apiserver, as `actor`, whether that may do what the attributes say. A refusal of the review is no verdict,
/// unless it is of the token.
pub async fn ask(api: &ApiServer, actor: &Actor, attributes: &Attributes) -> Result<Verdict, Failure> {
    send(api, actor, attributes).await.map_err(|why| if why.code() == 401 { why } else { why.into_unavailable() })
}

/// Sends a review, and gives any refusal of it as it is.
pub async fn send(api: &ApiServer, actor: &Actor, attributes: &Attributes) -> Result<Verdict, Failure> {
    let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    let reply = api.post(actor, path, attributes.0.clone().into()).await?;
    let undecided = |why| Verdict::Undecided(Failure::unavailable(format!("access cannot be checked: {why}")));
    let error = json::scalar(&reply, "status.evaluationError").filter(|error| !error.is_empty());
    Ok(match (json::scalar(&reply, "status.allowed").as_deref(), error) {
        (Some("true"), _) => Verdict::Allowed,
        (Some("false"), None) => Verdict::Denied,
        (_, error) => undecided(error.unwrap_or_else(|| "a review has no result".into())),
    })
}
