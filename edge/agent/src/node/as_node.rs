//! Requests that the agent makes by itself, as its node.

use holdfast_proto::wire::{Credential, Request};
use serde_json::Value;

/// Makes a request with a body of JSON, or without one if `body` is null. A patch is a merge patch.
pub fn request(method: &str, target: String, body: &Value) -> Request {
    Request {
        credential: Some(Credential::KUBELET),
        method: method.into(),
        target,
        accept: "application/json".into(),
        content_type: if method == "PATCH" { "application/merge-patch+json" } else { "application/json" }.into(),
        user_agent: "holdfast-edge".into(),
        body: if body.is_null() { String::new() } else { body.to_string() }.into(),
        ..Request::default()
    }
}
