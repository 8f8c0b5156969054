//! Asks the apiserver what a caller may do, for what the edge answers in its place and has no grant for.

use holdfast_proto::api::json::scalar;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::wire::{Credential, Failure, Request};
use holdfast_replica::auth::Caller;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::serve::upstream::{HELD_POD, Upstream};

const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const MAX_REVIEW: usize = 64 << 10;

/// What a request asks to do, as a review has it. An empty namespace or name stands for all.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Attributes {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub verb: String,
    #[prost(string, tag = "3")]
    pub group: String,
    #[prost(string, tag = "4")]
    pub version: String,
    #[prost(string, tag = "5")]
    pub resource: String,
    #[prost(string, tag = "6")]
    pub subresource: String,
    #[prost(string, tag = "7")]
    pub name: String,
}

impl Attributes {
    /// Describes a verb on a resource, without a subresource.
    pub fn new(verb: &str, resource: &Resource, namespace: &str, name: &str) -> Self {
        let Resource { group, version, plural } = resource.clone();
        let (namespace, verb, name) = (namespace.into(), verb.into(), name.into());
        Self { namespace, verb, group, version, resource: plural, subresource: String::new(), name }
    }

    /// Whether one who may do this may do `other`. RBAC does not tell versions apart.
    pub fn covers(&self, other: &Self) -> bool {
        (&self.verb, &self.group, &self.resource, &self.subresource)
            == (&other.verb, &other.group, &other.resource, &other.subresource)
            && (self.namespace.is_empty() || self.namespace == other.namespace)
            && (self.name.is_empty() || self.name == other.name)
    }
}

/// Asks the apiserver whether the credential's owner may do this. An error is no verdict. A 401 is one on the token
/// alone, which is retired: its account may have others.
pub async fn review(upstream: &Upstream, credential: &Credential, attributes: &Attributes) -> Result<bool, Failure> {
    let request = Request {
        credential: Some(credential.clone()),
        method: "POST".into(),
        target: ACCESS_REVIEWS.into(),
        content_type: "application/json".into(),
        body: json!({ "spec": { "resourceAttributes": attributes } }).to_string().into(),
        ..Request::default()
    };
    let reply = match upstream.fetch(request, MAX_REVIEW).await {
        Err(why) if why.is_answer() && why.code() != 401 => return Ok(false),
        fetched => fetched?,
    };
    let error = scalar(&reply.body, "status.evaluationError").filter(|error| !error.is_empty());
    match (scalar(&reply.body, "status.allowed").as_deref(), error) {
        (Some("true"), _) => Ok(true),
        (Some("false"), None) => Ok(false),
        (_, error) => Err(Failure::unavailable(format!(
            "access cannot be checked: {:.300}",
            error.unwrap_or_else(|| reply.message())
        ))),
    }
}

/// Reviews a permit. If that `is_held`, a no will withdraw it, and is made sure of.
pub async fn review_of(
    upstream: &Upstream,
    credential: &Credential,
    attributes: &Attributes,
    is_held: bool,
) -> Result<bool, Failure> {
    let is_allowed = review(upstream, credential, attributes).await?;
    if is_allowed || !is_held {
        return Ok(is_allowed);
    }
    check_ready(upstream).await?;
    review(upstream, credential, attributes).await
}

/// Reviews a permit whose caller has no request open. The permit ends with the last of the caller's tokens.
pub async fn recheck(upstream: &Upstream, caller: &Caller, attributes: &Attributes) -> Result<bool, Failure> {
    let mut refused = None;
    loop {
        let catalog = upstream.replica.catalog();
        let Some(credential) = catalog.credential(caller) else {
            return if catalog.has_token(caller) { Err(Failure::unavailable(HELD_POD)) } else { Ok(false) };
        };
        match review_of(upstream, &credential, attributes, true).await {
            Err(why) if why.code() == 401 && refused.as_ref() != Some(&credential) => refused = Some(credential),
            verdict => return verdict,
        }
    }
}

/// Fails unless the apiserver is ready. One that is starting denies everything.
pub async fn check_ready(upstream: &Upstream) -> Result<(), Failure> {
    let ready = Request { method: "GET".into(), target: "/readyz".into(), ..Request::default() };
    match upstream.fetch(ready, MAX_REVIEW).await?.code {
        200 => Ok(()),
        _ => Err(Failure::unavailable("the cloud's apiserver is not ready")),
    }
}
