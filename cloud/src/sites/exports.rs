//! Which Services of the cloud an edge may reach.

use holdfast_proto::api::labels::{LabelSelector, Labels};
use holdfast_proto::wire::{self, ExportedPort};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

/// The label of an exported Service, with the value `true`.
const EXPORT: &str = "holdfast.io/export";
/// Its annotation with a selector of edges.
const EXPORT_TO: &str = "holdfast.io/export-to";
/// The label by which that selector names a site.
pub const SITE_LABEL: &str = "holdfast.io/site";
/// The `appProtocol` of a port that takes messages and no connections, so that it can trust their headers.
const ONLY_MESSAGES: &str = "holdfast.io/messages";

/// A Service with the label.
#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    /// What an edge is told.
    pub told: wire::Export,
    edges: LabelSelector,
    /// An edge is to come to the same endpoint each time.
    pub has_affinity: bool,
}

impl Export {
    /// Reads a Service. `None` unless it has the label. One that cannot be exported has a problem, and no port.
    pub fn of(service: &Service) -> Option<Self> {
        service.labels().get(EXPORT).filter(|value| *value == "true")?;
        let spec = service.spec.clone().unwrap_or_default();
        let tcp = spec.ports.into_iter().flatten().filter(|port| port.protocol.as_deref().is_none_or(|it| it == "TCP"));
        let mut ports: Vec<_> = tcp
            .map(|it| ExportedPort {
                name: it.name.unwrap_or_default(),
                app_protocol: it.app_protocol.unwrap_or_default(),
                number: it.port.unsigned_abs(),
            })
            .collect();
        let edges = service.annotations().get(EXPORT_TO).map_or("", String::as_str).parse::<LabelSelector>();
        let problem = match &edges {
            Err(why) => format!("its annotation {EXPORT_TO} is no label selector: {:.200}", why.to_string()),
            Ok(_) if spec.cluster_ip.is_none_or(|ip| ip.is_empty() || ip == "None") => "it has no cluster IP".into(),
            Ok(_) if ports.is_empty() => "it has no TCP port".into(),
            Ok(_) => String::new(),
        };
        if !problem.is_empty() {
            ports.clear();
        }
        let told = wire::Export {
            namespace: service.namespace()?,
            name: service.name_any(),
            ports,
            ip_families: spec.ip_families.unwrap_or_default(),
            problem,
        };
        let has_affinity = spec.session_affinity.is_some_and(|it| it == "ClientIP");
        Some(Self { told, edges: edges.unwrap_or_default(), has_affinity })
    }

    /// Whether an edge with these labels is told of it.
    pub fn is_for(&self, edge: &Labels) -> bool {
        self.edges.matches(edge)
    }

    /// Whether the port with this name takes nothing but messages.
    pub fn takes_only_messages(&self, name: &str) -> bool {
        self.told.ports.iter().any(|port| port.name == name && port.app_protocol == ONLY_MESSAGES)
    }

    /// Whether an edge that is told of it may reach the port with this name.
    pub fn has_port(&self, name: &str) -> bool {
        self.told.ports.iter().any(|port| port.name == name)
    }
}
