//! Whole HTTP replies.

use super::Reply;
use crate::api::status::Status;

impl From<Status> for Reply {
    fn from(status: Status) -> Self {
        let mut body = status.to_json();
        body.push(b'\n');
        Reply::json(status.code, body)
    }
}

impl Reply {
    /// Makes a reply in plain text.
    pub fn text(code: u32, body: impl Into<bytes::Bytes>) -> Self {
        Self { code, content_type: "text/plain; charset=utf-8".into(), body: body.into(), ..Self::default() }
    }

    /// Makes a reply whose body is JSON.
    pub fn json(code: u32, body: impl Into<bytes::Bytes>) -> Self {
        Self { content_type: "application/json".into(), ..Self::text(code, body) }
    }

    /// Takes in a header, if it is one that a reply keeps. `name` is in lower case.
    pub fn note_header(&mut self, name: &str, value: &[u8]) {
        let value = String::from_utf8_lossy(value);
        match name {
            "content-type" => self.content_type = value.into(),
            "retry-after" => self.retry_after = value.parse().unwrap_or_default(),
            "warning" => self.warnings.push(value.into()),
            _ => {}
        }
    }

    /// Reads the body as a `Status`, if it can be one.
    pub fn status(&self) -> Option<Status> {
        serde_json::from_slice(&self.body).ok()
    }

    /// Gives what an error says, for people.
    pub fn message(&self) -> String {
        match self.status() {
            Some(status) => status.message,
            None => String::from_utf8_lossy(&self.body).trim().chars().take(300).collect(),
        }
    }

    /// Whether this says that the resource exists and has no object called `name`.
    pub fn lacks_object(&self, name: &str) -> bool {
        self.code == 404 && self.status().and_then(|status| status.details).is_some_and(|details| details.name == name)
    }
}
