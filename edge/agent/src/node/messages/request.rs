//! Which requests are messages, and what is kept of one.

use std::num::NonZeroU16;

use bytes::Bytes;
use holdfast_proto::api::object::key;
use holdfast_proto::api::path::may_escape;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::messages::{MAX_BODY, MAX_HEADERS, MAX_MESSAGE, is_passed};
use holdfast_proto::wire::{Header, OutboxMessage};
use http::Method;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use prost::Message;

use crate::authz::Attributes;
use crate::node::site::Port;

/// The verbs of a POST and of a PUT.
pub const VERBS: &[&str] = &["create", "update"];
const MAX_OWN_KEY: usize = 255;
/// What the key and the serial may add to a message.
const ADDED_LATER: usize = 512;

/// Describes the right to send a message. `name` is as the path has it, with its port.
pub fn right(verb: &str, namespace: &str, name: &str) -> Attributes {
    let services = Resource::new("", "v1", "services");
    Attributes { subresource: "proxy".into(), ..Attributes::new(verb, &services, namespace, name) }
}

/// A POST or a PUT to a Service's `proxy` path, with `Prefer: respond-async`.
pub struct Posted<'a> {
    head: &'a Parts,
    namespace: &'a str,
    /// As `[SCHEME:]NAME[:PORT]`.
    name: String,
    /// What follows `proxy`.
    path: &'a str,
}

fn prefers_async(head: &Parts) -> bool {
    let lists = head.headers.get_all("prefer").iter().filter_map(|value| value.to_str().ok());
    let mut preferences = lists.flat_map(|list| list.split(',')).filter_map(|it| it.split(';').next());
    preferences.any(|name| name.trim().eq_ignore_ascii_case("respond-async"))
}

impl<'a> Posted<'a> {
    /// Reads a request's head. `None` for any other request.
    pub fn recognize(head: &'a Parts) -> Option<Self> {
        let (namespace, rest) = head.uri.path().strip_prefix("/api/v1/namespaces/")?.split_once('/')?;
        let (name, rest) = rest.strip_prefix("services/")?.split_once('/')?;
        let path = rest.strip_prefix("proxy").filter(|path| path.is_empty() || path.starts_with('/'))?;
        let name = percent_decode_str(name).decode_utf8().ok()?.into();
        let is_write = head.method == Method::POST || head.method == Method::PUT;
        (is_write && prefers_async(head)).then_some(Self { head, namespace, name, path })
    }

    /// Gives the scheme, the name and the port, of which the first and the last may be empty.
    fn parts(&self) -> [&str; 3] {
        match self.name.splitn(3, ':').collect::<Vec<_>>()[..] {
            [scheme, name, port] => [scheme, name, port],
            [name, port] => ["", name, port],
            _ => ["", &self.name, ""],
        }
    }

    /// Gives the key of its Service.
    pub fn service(&self) -> String {
        key(self.namespace, self.parts()[1])
    }

    /// Gives the right that it takes.
    pub fn right(&self) -> Attributes {
        right(VERBS[usize::from(self.head.method == Method::PUT)], self.namespace, &self.name)
    }

    /// Gives the caller's own `Idempotency-Key`.
    pub fn own_key(&self) -> Result<Option<&str>, Status> {
        let Some(value) = self.head.headers.get("idempotency-key") else { return Ok(None) };
        let key = value.to_str().ok().filter(|key| (1..=MAX_OWN_KEY).contains(&key.len()));
        let why = || Status::bad_request(format!("an Idempotency-Key has 1 to {MAX_OWN_KEY} ASCII characters"));
        key.map(Some).ok_or_else(why)
    }

    /// Makes the message, without its key and its serial. `ports` are those that its Service exports.
    pub fn message(&self, ports: &[Port], body: Bytes) -> Result<OutboxMessage, Status> {
        let [scheme, _, asked] = self.parts();
        if !["", "http"].contains(&scheme) {
            return Err(Status::bad_request(
                "a message is delivered in plain HTTP, so its path can name no other scheme",
            ));
        }
        let number = asked.parse().ok().map(NonZeroU16::get);
        let is_asked = |port: &&Port| port.name == asked || Some(port.service_port) == number;
        let port = ports.iter().find(is_asked).ok_or_else(|| {
            let named: Vec<_> = ports.iter().map(|port| port.service_port).collect();
            Status::new(
                404,
                "NotFound",
                format!("the Service exports no port {asked:.63?}; give NAME:PORT with one of {named:?}"),
            )
        })?;
        let passed = self.head.headers.iter().filter(|(name, _)| is_passed(name.as_str()));
        let headers =
            passed.map(|(name, value)| Header { name: name.to_string(), value: value.as_bytes().to_vec().into() });
        let message = OutboxMessage {
            port: port.name.clone(),
            port_number: port.service_port.into(),
            is_put: self.head.method == Method::PUT,
            target: self.target()?,
            headers: headers.collect(),
            body,
            ..OutboxMessage::default()
        };
        if message.body.len() > MAX_BODY {
            return Err(Status::too_large(format!("a message's body may have {MAX_BODY} bytes")));
        }
        if message.headers.len() > MAX_HEADERS || message.encoded_len() + ADDED_LATER > MAX_MESSAGE {
            return Err(Status::too_large("the message's path and headers are too large"));
        }
        Ok(message)
    }

    fn target(&self) -> Result<String, Status> {
        if may_escape(self.path) {
            return Err(Status::bad_request("a message's path cannot begin with //, or have . or .. in it"));
        }
        let path = if self.path.is_empty() { "/" } else { self.path };
        Ok(self.head.uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}")))
    }
}

#[cfg(test)]
mod tests {
    use http::Request;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives the port and the target, or the code of the refusal.
    fn read(method: &str, rest: &str, prefer: &str) -> Option<Result<String, u32>> {
        let request = Request::builder().method(method).uri(format!("/api/v1/namespaces/a/services/{rest}"));
        let head = request.header("prefer", prefer).body(()).ok()?.into_parts().0;
        let ports = [Port { name: "web".into(), service_port: 80, ..Port::default() }];
        let message = Posted::recognize(&head)?.message(&ports, Bytes::new());
        Some(message.map(|it| format!("{} {}", it.port, it.target)).map_err(|status| status.code))
    }

    #[test]
    fn a_message_is_a_write_to_the_proxy_path_that_prefers_not_to_wait() {
        for (method, rest, expected) in [
            ("POST", "b:80/proxy/c%20d?e=f", Some(Ok("web /c%20d?e=f"))),
            ("PUT", "http:b:web/proxy", Some(Ok("web /"))),
            ("POST", "b%3A80/proxy/", Some(Ok("web /"))),
            ("POST", "b/proxy/", Some(Err(404))),
            ("POST", "b:81/proxy/", Some(Err(404))),
            ("POST", "https:b:80/proxy/", Some(Err(400))),
            ("POST", "b:80/proxy/%2e%2e/c", Some(Err(400))),
            ("POST", "b:80/proxyc", None),
            ("PUT", "b/status", None),
            ("GET", "b:80/proxy/", None),
        ] {
            assert_eq!(read(method, rest, "respond-async"), expected.map(|it| it.map(String::from)), "{rest}");
        }
        let is_message = |prefer| read("POST", "b:80/proxy/", prefer).is_some();
        assert_eq!(["wait=1, Respond-Async; a", "", "respond-async-not"].map(is_message), [true, false, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_target_is_absolute_and_does_not_climb(rest in "b:80/proxy(/(a|%2[eEfF]|\\.\\.?||[ -~]{0,3})){0,5}") {
            if let Some(Ok(read)) = read("POST", &rest, "respond-async") {
                let path = percent_decode_str(read["web ".len()..].split('?').next().unwrap()).decode_utf8_lossy();
                prop_assert!(path.starts_with('/') && !path.starts_with("//") && !path.split('/').any(|it| it == ".."));
            }
        }
    }
}
