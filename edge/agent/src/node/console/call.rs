//! A request for a pod's logs, or to exec, attach or forward a port, and what the apiserver would ask of the kubelet.

use holdfast_proto::api::labels::check_subdomain;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use http::request::Parts;
use http::{Method, Uri};
use serde::Deserialize;

use crate::api::{RequestInfo, Subresource};
use crate::authz::Attributes;
use crate::node::kinds::pod::PodSpec;

const LOG_OPTIONS: [&str; 8] =
    ["follow", "limitBytes", "previous", "sinceSeconds", "sinceTime", "stream", "tailLines", "timestamps"];
/// The apiserver's name for each switch, and the kubelet's.
const SWITCHES: [(&str, &str); 4] = [("stdin", "input"), ("stdout", "output"), ("stderr", "error"), ("tty", "tty")];

/// What a call does with its pod.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Log,
    Exec,
    Attach,
    PortForward,
}

impl Action {
    /// Every action.
    pub const ALL: [Self; 4] = [Self::Log, Self::Exec, Self::Attach, Self::PortForward];

    /// Gives the pod's subresource that it is asked at.
    pub fn subresource(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Exec => "exec",
            Self::Attach => "attach",
            Self::PortForward => "portforward",
        }
    }

    /// Gives the right that it needs on a pod. An empty name stands for all.
    pub fn attributes(self, namespace: &str, pod: &str) -> Attributes {
        // A WebSocket is opened with a GET, but that does not make it a read.
        let verb = if self == Self::Log { "get" } else { "create" };
        let of_pod = Attributes::new(verb, &Resource::new("", "v1", "pods"), namespace, pod);
        Attributes { subresource: self.subresource().into(), ..of_pod }
    }
}

/// A request that the console serves.
pub struct Call {
    pub namespace: String,
    pub pod: String,
    pub action: Action,
    options: Vec<(String, String)>,
}

fn is_on(value: &str) -> bool {
    value != "0" && !value.eq_ignore_ascii_case("false")
}

impl Call {
    /// Parses a request that the console serves. `None` for any other.
    pub fn recognize(head: &Parts, info: &RequestInfo) -> Option<Self> {
        let Subresource { namespace, name: pod, subresource } = info.subresource_of("pods")?;
        let action = Action::ALL.into_iter().find(|action| action.subresource() == subresource)?;
        let is_upgrade = head.headers.get("upgrade").is_some_and(|protocol| protocol != "h2c");
        let fits = match action {
            // Only the apiserver makes a WebSocket of a log.
            Action::Log => head.method == Method::GET && !is_upgrade,
            _ => [Method::GET, Method::POST].contains(&head.method) && is_upgrade,
        };
        check_subdomain(namespace).and(check_subdomain(pod)).ok().filter(|()| fits)?;
        let options = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        Some(Self { namespace: namespace.into(), pod: pod.into(), action, options })
    }

    fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.options.iter().filter(move |(given, _)| given == name).map(|(_, value)| &**value)
    }

    fn container<'a>(&'a self, spec: &'a PodSpec) -> Result<&'a str, Status> {
        let lists = [&spec.containers, &spec.init_containers, &spec.ephemeral_containers];
        let all = || lists.into_iter().flatten().map(|container| container.name.as_str());
        let pod = &self.pod;
        match (self.values("container").next().filter(|it| !it.is_empty()), &spec.containers[..]) {
            (Some(name), _) if all().any(|it| it == name) && check_subdomain(name).is_ok() => Ok(name),
            (Some(name), _) => Err(Status::bad_request(format!("container {name:.300} is not valid for pod {pod}"))),
            (None, [only]) if check_subdomain(&only.name).is_ok() => Ok(&only.name),
            (None, _) => {
                let choice = all().collect::<Vec<_>>().join(" ");
                Err(Status::bad_request(format!(
                    "a container name must be specified for pod {pod}, choose one of: [{choice}]"
                )))
            }
        }
    }

    fn switches(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        SWITCHES.into_iter().filter(|(name, _)| self.values(name).next().is_some_and(is_on))
    }

    /// Gives the apiserver's path and query for an exec, an attach or a port-forward. It is written anew from what the
    /// kubelet will be told, so that the two cannot read it differently.
    pub fn target_in_cluster(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        for name in ["command", "container", "ports"] {
            query.extend_pairs(self.values(name).map(|value| (name, value)));
        }
        query.extend_pairs(self.switches().map(|(name, _)| (name, "true")));
        let Self { namespace, pod, action, .. } = self;
        format!("/api/v1/namespaces/{namespace}/pods/{pod}/{}?{}", action.subresource(), query.finish())
    }

    /// Gives the kubelet's path and query. `spec` is the pod's.
    pub fn target(&self, spec: &PodSpec) -> Result<Uri, Status> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let (root, container) = match self.action {
            Action::Log => {
                query.extend_pairs(self.options.iter().filter(|(name, _)| LOG_OPTIONS.contains(&&**name)));
                ("containerLogs", Some(self.container(spec)?))
            }
            Action::Exec | Action::Attach => {
                query.extend_pairs(self.values("command").map(|word| ("command", word)));
                query.extend_pairs(self.switches().map(|(_, name)| (name, "1")));
                (self.action.subresource(), Some(self.container(spec)?))
            }
            Action::PortForward => {
                query.extend_pairs(self.values("ports").map(|ports| ("port", ports)));
                ("portForward", None)
            }
        };
        let path = [root, &self.namespace, &self.pod].into_iter().chain(container).collect::<Vec<_>>().join("/");
        format!("/{path}?{}", query.finish())
            .parse()
            .map_err(|_| Status::bad_request("the request's options are too long"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn target(uri: &str, is_upgrade: bool) -> Option<Uri> {
        let request = http::Request::get(uri).header(if is_upgrade { "upgrade" } else { "accept" }, "websocket");
        let spec = json!({ "containers": [{ "name": "main" }], "initContainers": [{ "name": "init" }] });
        let spec = serde_json::from_value(spec).unwrap();
        let head = request.body(()).ok()?.into_parts().0;
        Call::recognize(&head, &RequestInfo::parse(&head.method, head.uri.path(), ""))?.target(&spec).ok()
    }

    #[test]
    fn the_kubelet_is_asked_in_its_own_words() {
        for (asked, is_upgrade, expected) in [
            ("log?tailLines=1&pretty=1&container=init", false, "/containerLogs/n/p/init?tailLines=1"),
            (
                "exec?command=a%26b&command=c&stdin=true&stdout=false&tty",
                true,
                "/exec/n/p/main?command=a%26b&command=c&input=1&tty=1",
            ),
            ("portforward?ports=80,81", true, "/portForward/n/p?port=80%2C81"),
        ] {
            assert_eq!(target(&format!("/api/v1/namespaces/n/pods/p/{asked}"), is_upgrade).unwrap(), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_log_is_of_the_pod_that_was_named(pod in "(p|\\.|%2[eEfF]){1,3}", container in "(main|/|\\.\\.|%2[eEfF]|%3[fF]|exec){0,4}") {
            if let Some(target) = target(&format!("/api/v1/namespaces/n/pods/{pod}/log?container={container}"), false) {
                prop_assert!(!pod.contains('%') && pod.starts_with('p'));
                prop_assert_eq!(target.path(), format!("/containerLogs/n/{pod}/main"));
            }
        }
    }
}
