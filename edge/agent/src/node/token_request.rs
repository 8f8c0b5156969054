//! The kubelet's TokenRequests. Replies are stored, so that its pods start offline.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use base64::prelude::*;
use holdfast_proto::api::json;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::{Credential, Failure, Reply, Request};
use holdfast_replica::Catalog;
use holdfast_replica::auth::{Account, Issued, Token};
use holdfast_replica::input::Command;
use parking_lot::Mutex;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::kinds::pod::Pod;
use super::kinds::volume::{TokenSource, Volume};
use super::{as_node, needs};
use crate::api::ApiRequest;
use crate::api::accept::{Shape, negotiate};
use crate::objects::Metadata;
use crate::serve::upstream::{Upstream, warning};

const MAX_REPLY: usize = 64 << 10;
/// Half of the shortest life that a token can have.
const FRESH_FOR: Duration = Duration::from_secs(300);

/// The hash of a request.
pub type Key = [u8; 32];

/// When each token was issued that the kubelet has yet to ask for.
#[derive(Default)]
pub struct Prefetched(Mutex<BTreeMap<Key, Instant>>);

#[derive(Message, Deserialize)]
struct Object {
    #[prost(message, required, tag = "2")]
    spec: Spec,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[prost(string, repeated, tag = "1")]
    #[serde(deserialize_with = "null_is_none")]
    audiences: Vec<String>,
    #[prost(message, required, tag = "3")]
    bound_object_ref: BoundObject,
    #[prost(int64, optional, tag = "4")]
    expiration_seconds: Option<i64>,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
struct BoundObject {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    uid: String,
}

fn null_is_none<'de, D: serde::Deserializer<'de>>(list: D) -> Result<Vec<String>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}

/// `None` unless it asks for a token that is bound to a pod.
fn parse(body: &[u8]) -> Option<Spec> {
    let Object { spec } = crate::objects::peek(body)?;
    (spec.bound_object_ref.kind == "Pod" && !spec.bound_object_ref.uid.is_empty()).then_some(spec)
}

/// The token in a reply, with the owner that the apiserver will see in it.
fn owner(reply: &[u8], pod: &str) -> Option<Token> {
    let token = json::scalar(reply, "status.token")?;
    let claims: serde_json::Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    let (namespace, uid) =
        (claims["kubernetes.io"]["namespace"].as_str()?, claims["kubernetes.io"]["serviceaccount"]["uid"].as_str()?);
    let groups = vec![
        "system:authenticated".into(),
        "system:serviceaccounts".into(),
        format!("system:serviceaccounts:{namespace}"),
    ];
    let account = Account { username: claims["sub"].as_str()?.into(), uid: uid.into(), groups };
    Some(Token { account: account.key(), token, pod: pod.into(), serial: 0 })
}

/// The kubelet's request for a token that is bound to a pod.
#[derive(Clone, PartialEq)]
pub struct TokenRequest {
    request: Request,
    spec: Spec,
}

impl TokenRequest {
    /// Parses a request whose reply is to be stored. Any other request is forwarded as it is.
    pub fn recognize(ApiRequest { info, wire: request, .. }: &ApiRequest<'_>) -> Option<Self> {
        let is_for_token = info.subresource_of("serviceaccounts")?.subresource == "token" && request.method == "POST";
        let takes_json = negotiate(&request.accept, Default::default()) == Some(Shape::Objects);
        if *request.acts_as() != Credential::KUBELET || !is_for_token || !takes_json || info.is_dry_run {
            return None;
        }
        Some(Self {
            spec: parse(&request.body)?,
            request: Request { accept: "application/json".into(), ..request.clone() },
        })
    }

    /// Gives the requests that the kubelet makes for a pod's volumes.
    pub fn all_of(pod: &Pod) -> Vec<Self> {
        let Metadata { namespace, name, uid, .. } = &pod.metadata;
        let Some(account) = needs::scope("serviceaccounts", Some(namespace), &pod.spec.service_account_name) else {
            return Vec::new();
        };
        let projections = pod.spec.volumes.iter().flat_map(Volume::projections);
        let sources: BTreeSet<_> = projections.flat_map(|it| &it.service_account_token).collect();
        let request_for = |source: &TokenSource| {
            let spec = Spec {
                audiences: Vec::from_iter(Some(source.audience.clone()).filter(|it| !it.is_empty())),
                bound_object_ref: BoundObject { kind: "Pod".into(), name: name.clone(), uid: uid.clone() },
                expiration_seconds: Some(source.expiration_seconds),
            };
            let mut body = json!({ "spec": spec });
            body["spec"]["boundObjectRef"]["apiVersion"] = "v1".into();
            let target = format!("{}/token", account.object_path(&pod.spec.service_account_name));
            Self { request: as_node::request("POST", target, &body), spec }
        };
        sources.into_iter().map(request_for).collect()
    }

    /// Gives the hash under which its reply is stored.
    pub fn key(&self) -> Key {
        sha256(json!([self.request.split_target().0, self.spec]).to_string().as_bytes())
    }

    /// Gives the stored token, if it is one for the apiserver.
    pub fn stored_token(&self, catalog: &Catalog) -> Option<Token> {
        let issued = catalog.issued.get(&self.key()).filter(|_| self.spec.audiences.is_empty())?;
        owner(&issued.json, &issued.pod)
    }

    /// Answers the kubelet. It gets the stored token at once if that was `prefetched` a moment ago, so that a link which
    /// has gone silent does not delay a swap. The same goes for a held pod, which the cluster gives no token.
    pub async fn answer(self, upstream: &Upstream, prefetched: &Prefetched) -> Reply {
        let (key, catalog) = (self.key(), upstream.replica.catalog());
        let is_fresh = prefetched.0.lock().remove(&key).is_some_and(|at| at.elapsed() < FRESH_FOR);
        match catalog.issued.get(&key) {
            Some(issued) if is_fresh || catalog.held_pods.contains(&issued.pod) => {
                Reply::json(201, issued.json.clone())
            }
            _ => self.forward(upstream).await,
        }
    }

    /// Gets the token before the kubelet asks for it.
    pub async fn prefetch(self, upstream: &Upstream, prefetched: &Prefetched) -> Reply {
        let (key, reply) = (self.key(), self.forward(upstream).await);
        let mut prefetched = prefetched.0.lock();
        prefetched.retain(|_, at| at.elapsed() < FRESH_FOR);
        prefetched.insert(key, Instant::now());
        reply
    }

    /// Forwards it and stores the token. If the cluster cannot be asked, it gives the stored one.
    async fn forward(self, upstream: &Upstream) -> Reply {
        let (key, replica) = (self.key(), &upstream.replica);
        let Self { request, spec } = self;
        let pod = spec.bound_object_ref.uid;
        match upstream.fetch(request, MAX_REPLY).await {
            Ok(reply) if reply.code == 201 => {
                // Whether the apiserver accepts other audiences, only it can say.
                if let Some(token) = owner(&reply.body, &pod).filter(|_| spec.audiences.is_empty()) {
                    replica.carry_out(Command::Token(token)).await;
                }
                replica.carry_out(Command::Issued(key, Some(Issued { pod, json: reply.body.clone() }))).await;
                reply
            }
            Err(why @ (Failure::Unavailable(_) | Failure::Limit(_))) => match replica.catalog().issued.get(&key) {
                Some(issued) => {
                    let warning = warning(&format!("holdfast: {:.400}; this token was issued earlier", why.message()));
                    Reply { warnings: vec![warning], ..Reply::json(201, issued.json.clone()) }
                }
                None => why.explain("this edge has no such token for this pod"),
            },
            refused => {
                replica.carry_out(Command::Issued(key, None)).await;
                refused.unwrap_or_else(Failure::into_reply)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::to_value;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn both_encodings_name_the_same_token(
            audiences in proptest::collection::vec("\\PC{0,5}", 0..3),
            (kind, uid) in ("Pod|Secret", "[a-f]{0,2}"),
            expiration_seconds: Option<i64>,
            damage: (prop::sample::Index, u8),
        ) {
            let is_for_pod = kind == "Pod" && !uid.is_empty();
            let spec = Spec { audiences, bound_object_ref: BoundObject { kind, name: "a".into(), uid }, expiration_seconds };
            let (expected, text) = (is_for_pod.then(|| to_value(&spec).unwrap()), json!({ "spec": spec }).to_string());
            let protobuf = crate::objects::envelop(Object { spec }.encode_to_vec());
            for mut body in [text.into_bytes(), protobuf] {
                prop_assert_eq!(&parse(&body).map(|spec| to_value(spec).unwrap()), &expected);
                *damage.0.get_mut(&mut body) = damage.1;
                prop_assert!(parse(&body).is_none_or(|spec| spec.bound_object_ref.kind == "Pod"));
            }
        }
    }
}
