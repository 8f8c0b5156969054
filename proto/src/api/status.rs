//! Kubernetes `Status` objects, the body of every error.

use serde::{Deserialize, Serialize};

use crate::api::resource::Resource;

/// The most causes that an error lists. Its texts have limits too, so that no request can make it large.
pub const MAX_CAUSES: usize = 32;
const MAX_MESSAGE: usize = 4096;
const MAX_DETAIL: usize = 512;

/// An error of the Kubernetes API.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<Details>>,
    pub code: u32,
}

/// The object that an error is about, and the error's causes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<FieldCause>,
}

/// One cause of an error, with the field that it concerns.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FieldCause {
    pub reason: String,
    pub message: String,
    pub field: String,
}

impl Status {
    /// Makes an error without details.
    pub fn new(code: u32, reason: &str, message: impl Into<String>) -> Self {
        Self { message: message.into(), reason: reason.into(), details: None, code }
    }

    /// Gives the same error with `details`.
    pub fn with_details(self, details: Details) -> Self {
        Self { details: Some(details.into()), ..self }
    }

    /// Makes a 400, for a request that cannot be understood.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, "BadRequest", message)
    }

    /// Makes a 401, for a caller who is not known.
    pub fn unauthorized() -> Self {
        Self::new(401, "Unauthorized", "Unauthorized")
    }

    /// Makes a 403, for a caller who lacks the right.
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(403, "Forbidden", message)
    }

    /// Makes the 404 for an object that does not exist.
    pub fn not_found(resource: &Resource, name: &str) -> Self {
        Self::about(resource, name, 404, "NotFound", "not found")
    }

    /// Makes the 409 for a name that is taken.
    pub fn already_exists(resource: &Resource, name: &str) -> Self {
        Self::about(resource, name, 409, "AlreadyExists", "already exists")
    }

    /// Makes the 409 for a write that conflicts with the object's state.
    pub fn conflict(resource: &Resource, name: &str, why: &str) -> Self {
        let message = format!("Operation cannot be fulfilled on {resource} {name:?}: {why}");
        Self { message, ..Self::about(resource, name, 409, "Conflict", "") }
    }

    /// Makes an error about one object. `predicate` follows the object's name in the message.
    pub fn about(resource: &Resource, name: &str, code: u32, reason: &str, predicate: &str) -> Self {
        let details = Details {
            name: name.into(),
            group: resource.group.clone(),
            kind: resource.plural.clone(),
            causes: Vec::new(),
        };
        Self::new(code, reason, format!("{resource} {name:?} {predicate}")).with_details(details)
    }

    /// Makes the 422 for an object that fails validation. `details` name the object, and have at least one cause.
    pub fn invalid(details: Details) -> Self {
        let Details { name, group, kind, causes } = &details;
        let texts: Vec<_> = causes.iter().map(|cause| format!("{}: {}", cause.field, cause.message)).collect();
        let text = match &texts[..] {
            [only] => only.clone(),
            several => format!("[{}]", several.join(", ")),
        };
        let dot = if group.is_empty() { "" } else { "." };
        Self::new(422, "Invalid", format!("{kind}{dot}{group} {name:?} is invalid: {text}")).with_details(details)
    }

    /// Makes a 410, for a version or a continuation that is too old.
    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(410, "Expired", message)
    }

    /// Makes a 413, for a request that is too large.
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(413, "RequestEntityTooLarge", message)
    }

    /// Makes a 429, for a limit that was reached.
    pub fn too_many(message: impl Into<String>) -> Self {
        Self::new(429, "TooManyRequests", message)
    }

    /// Makes a 503, for a request that cannot be answered now.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(503, "ServiceUnavailable", message)
    }

    /// Makes the 504 for a write that may or may not have happened.
    pub fn outcome_unknown(why: &str) -> Self {
        Self::new(504, "Timeout", format!("the request was sent, but its outcome is unknown: {why}"))
    }

    /// Errors quote what their requests have sent, so this cuts what is too long.
    fn abridged(&self) -> Self {
        let cut = |text: &str, bytes: usize| text[..text.floor_char_boundary(bytes)].to_owned();
        let cause = |FieldCause { reason, message, field }: &FieldCause| FieldCause {
            reason: reason.clone(),
            message: cut(message, MAX_DETAIL),
            field: cut(field, MAX_DETAIL),
        };
        let details = self.details.as_deref().map(|Details { name, group, kind, causes }| Details {
            name: cut(name, MAX_DETAIL),
            group: cut(group, MAX_DETAIL),
            kind: cut(kind, MAX_DETAIL),
            causes: causes.iter().take(MAX_CAUSES).map(cause).collect(),
        });
        let message = cut(&self.message, MAX_MESSAGE);
        Self { message, reason: self.reason.clone(), details: details.map(Box::new), code: self.code }
    }

    /// Gives the whole `Status` object as JSON, with long texts and lists cut.
    pub fn to_json(&self) -> Vec<u8> {
        let fields = serde_json::to_vec(&self.abridged()).unwrap_or_default();
        let head = br#"{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure","#;
        [head, fields.get(1..).unwrap_or_default()].concat()
    }
}
