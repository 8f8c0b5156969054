//! Forwarded requests.

use super::{Credential, Request, Upgrade};

/// The bodies against which a reply or a change can be a delta.
const ECHOED: std::ops::RangeInclusive<usize> = (4 << 10)..=(2 << 20);

/// What a request is for, as far as the link treats it differently.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    /// A watch, a log that is followed, or an upgraded connection. It can stay open for hours.
    Lasting,
    Write,
    /// A write of a lease. It, and its reply, will be much like the last one. One with a token does not count, so that
    /// the size of a frame never depends on one caller's secret and another's text.
    Renewal,
}

impl Upgrade {
    /// Gives the headers of the upgrade, by name. An empty one is absent.
    pub fn headers(&mut self) -> [(&'static str, &mut String); 5] {
        [
            ("upgrade", &mut self.protocol),
            ("x-stream-protocol-version", &mut self.stream_versions),
            ("sec-websocket-key", &mut self.websocket_key),
            ("sec-websocket-version", &mut self.websocket_version),
            ("sec-websocket-protocol", &mut self.websocket_protocols),
        ]
    }
}

impl Request {
    /// Gives the headers that are forwarded, by name. An empty one is absent.
    pub fn headers(&mut self) -> [(&'static str, &mut String); 5] {
        [
            ("accept", &mut self.accept),
            ("content-type", &mut self.content_type),
            ("content-encoding", &mut self.content_encoding),
            ("if-none-match", &mut self.if_none_match),
            ("user-agent", &mut self.user_agent),
        ]
    }

    /// Gives whom it acts as.
    pub fn acts_as(&self) -> &Credential {
        self.credential.as_ref().unwrap_or(&Credential::EDGE)
    }

    /// Gives what the request is for.
    pub fn purpose(&self) -> Purpose {
        let has_token = self.acts_as().token().is_some();
        match self.method.as_str() {
            _ if self.upgrade.is_some() => Purpose::Lasting,
            "PUT" if self.target.starts_with("/apis/coordination.k8s.io/") && !has_token => Purpose::Renewal,
            _ if !self.is_read() => Purpose::Write,
            _ if self.asks_to_follow() => Purpose::Lasting,
            _ => Purpose::Read,
        }
    }

    /// Whether it is a write so large that it should not come back whole.
    pub fn is_echoed(&self) -> bool {
        ECHOED.contains(&self.body.len()) && self.purpose() == Purpose::Write
    }

    /// Whether it is a GET or a HEAD.
    pub fn is_read(&self) -> bool {
        ["GET", "HEAD"].contains(&self.method.as_str())
    }

    /// Gives its path and its query.
    pub fn split_target(&self) -> (&str, &str) {
        self.target.split_once('?').unwrap_or((&self.target, ""))
    }

    fn asks_to_follow(&self) -> bool {
        let (path, query) = self.split_target();
        let segments: Vec<_> = path.split('/').take(5).collect();
        let is_watch_path = matches!(segments[..], ["", "api", _, "watch", ..] | ["", "apis", _, _, "watch"]);
        let is_on = |value: &str| value != "0" && !value.eq_ignore_ascii_case("false");
        let mut options = form_urlencoded::parse(query.as_bytes());
        is_watch_path || options.any(|(name, value)| matches!(&*name, "watch" | "follow") && is_on(&value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_purpose_goes_by_what_is_asked_and_not_by_names() {
        let lease = "/apis/coordination.k8s.io/v1/namespaces/a/leases/b";
        for (method, target, credential, purpose) in [
            ("GET", "/api/v1/events?limit=1&watch=true", Credential::EDGE, Purpose::Lasting),
            ("GET", "/api/v1/events?watch", Credential::EDGE, Purpose::Lasting),
            ("GET", "/apis/a/v1/watch/things", Credential::EDGE, Purpose::Lasting),
            ("GET", "/api/v1/namespaces/a/pods/b/log?follow=1", Credential::EDGE, Purpose::Lasting),
            ("GET", "/api/v1/events?watch=false", Credential::EDGE, Purpose::Read),
            ("GET", "/api/v1/namespaces/watch/pods/follow?labelSelector=watch", Credential::EDGE, Purpose::Read),
            ("DELETE", "/api/v1/events?watch=true", Credential::EDGE, Purpose::Write),
            ("PUT", lease, Credential::KUBELET, Purpose::Renewal),
            ("PUT", lease, Credential::bearer("a"), Purpose::Write),
        ] {
            let request = Request {
                method: method.into(),
                target: target.into(),
                credential: Some(credential),
                ..Request::default()
            };
            assert_eq!(request.purpose(), purpose, "{method} {target}");
        }
    }
}
