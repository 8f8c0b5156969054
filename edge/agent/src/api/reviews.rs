//! A caller's questions of what it may do. The apiserver answers them, and offline the edge does, for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Reply, Request};
use http::Method;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::feature::Feature;
use super::path::Route;
use super::request::{ApiRequest, RequestInfo};
use super::rights::{ACCESS_REVIEWS, AUTHORIZATION, RULES_REVIEWS, may_get, rights_of};
use crate::authz::Attributes;
use crate::objects::{self, Field, Kind, Layout};
use crate::serve::server::Server;

const MAX_QUESTION: usize = 16 << 10;
const MAX_REPLY: usize = 4 << 20;

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
struct AccessReview {
    #[prost(message, required, tag = "2")]
    spec: Question,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Question {
    #[prost(message, tag = "1")]
    resource_attributes: Option<Attributes>,
    #[prost(message, tag = "2")]
    non_resource_attributes: Option<PathAttributes>,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
struct PathAttributes {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, tag = "2")]
    verb: String,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
struct RulesReview {
    #[prost(message, required, tag = "2")]
    spec: RulesQuestion,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
struct RulesQuestion {
    #[prost(string, tag = "1")]
    namespace: String,
}

impl Kind for AccessReview {
    const API_VERSION: &str = "authorization.k8s.io/v1";
    const KIND: &str = "SelfSubjectAccessReview";
    const LAYOUT: Layout = &[(2, Field::Message(&[(1, Field::Message(&[])), (2, Field::Message(&[]))]))];
}

impl Kind for RulesReview {
    const API_VERSION: &str = AccessReview::API_VERSION;
    const KIND: &str = "SelfSubjectRulesReview";
    const LAYOUT: Layout = &[(2, Field::Message(&[]))];
}

/// Whether it is a question that the edge can answer offline.
pub fn is_review(ApiRequest { info, wire, .. }: &ApiRequest<'_>) -> bool {
    let is_of_reviews = [ACCESS_REVIEWS, RULES_REVIEWS].iter().any(|plural| info.is_collection(AUTHORIZATION, plural));
    wire.method == "POST" && wire.body.len() <= MAX_QUESTION && is_of_reviews
}

/// Answers a review from the apiserver, or offline from the caller's rights at the edge. A review changes nothing, so
/// it falls back as soon as a read does.
pub async fn answer(
    server: &Arc<Server>,
    features: &[Arc<dyn Feature>],
    request: &ApiRequest<'_>,
) -> Result<Reply, Reply> {
    let why = match server.upstream.fetch(request.wire.clone(), MAX_REPLY).await {
        Err(why) if why.is_unavailable() => why,
        answered => return answered.map_err(|why| why.into_reply()),
    };
    let caller = server.identify_promptly(request.wire.acts_as()).await?;
    let rights = rights_of(&server.upstream.replica.catalog(), features, &caller);
    let Request { content_type, body, .. } = &request.wire;
    let reason = |verdict: &str| format!("holdfast: this edge is offline ({:.300}), and {verdict}", why.message());
    if request.info.is_collection(AUTHORIZATION, RULES_REVIEWS) {
        let review = objects::decode::<RulesReview>(content_type, body)?.object;
        let error = reason("this is only what it allows meanwhile");
        let rules = rules_in(&rights, &review.spec.namespace);
        let status =
            json!({ "resourceRules": rules, "nonResourceRules": [], "incomplete": true, "evaluationError": error });
        return Ok(with_status(&review, status));
    }
    let review = objects::decode::<AccessReview>(content_type, body)?.object;
    let is_allowed = match (&review.spec.resource_attributes, &review.spec.non_resource_attributes) {
        (Some(asked), None) => {
            rights.iter().any(|right| right.covers(asked)) || may_get(&server.upstream.replica, &caller, asked).await
        }
        (None, Some(PathAttributes { path, verb })) => {
            verb == "get"
                && matches!(RequestInfo::parse(&Method::GET, path, "").route, Route::Health | Route::Discovery(_))
        }
        _ => return Err(Status::new(422, "Invalid", "give resourceAttributes or nonResourceAttributes").into()),
    };
    // The apiserver is only busy, and a client may remember a no for minutes.
    if let Some(retry) = why.retry().filter(|_| !is_allowed) {
        return Err(retry.clone());
    }
    let verdict = if is_allowed {
        "allows this by what the cluster last allowed"
    } else {
        "cannot do this until the link is back"
    };
    Ok(with_status(&review, json!({ "allowed": is_allowed, "reason": reason(verdict) })))
}

fn with_status<T: Kind>(review: &T, status: Value) -> Reply {
    let mut value = objects::to_value(review);
    (value["metadata"], value["status"]) = (json!({}), status);
    Reply::json(201, objects::to_json::<T>(&value))
}

fn rules_in(rights: &[Attributes], namespace: &str) -> Vec<Value> {
    let mut verbs = BTreeMap::<_, BTreeSet<_>>::new();
    for right in rights.iter().filter(|right| right.namespace.is_empty() || right.namespace == namespace) {
        let resource = format!("{}/{}", right.resource, right.subresource).trim_end_matches('/').to_owned();
        verbs.entry((&right.group, resource, &right.name)).or_default().insert(&right.verb);
    }
    let rule = |((group, resource, name), verbs): ((_, _, &String), _)| {
        let names = Vec::from_iter((!name.is_empty()).then_some(name));
        json!({ "apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": verbs })
    };
    verbs.into_iter().map(rule).collect()
}
