//! The fields that Holdfast can evaluate. This is the only place that knows the layout of particular types, and
//! the differential test checks each row against kube-apiserver.

use crate::api::json;
use crate::api::resource::Resource;

/// A field that a selector can name.
pub struct Field {
    pub name: &'static str,
    /// Where the value is. The first path that has one counts.
    paths: &'static [&'static str],
    /// The value if no path has one.
    default: &'static str,
}

impl Field {
    /// Gives the field's value in an object's JSON.
    pub fn read(&self, object: &[u8]) -> String {
        let found = self.paths.iter().find_map(|path| json::scalar(object, path).filter(|value| !value.is_empty()));
        found.unwrap_or_else(|| self.default.into())
    }
}

macro_rules! field {
    ($name:literal) => {
        field!($name, [$name], "")
    };
    ($name:literal, $paths:tt, $default:literal) => {
        Field { name: $name, paths: &$paths, default: $default }
    };
}

/// The selectable fields, besides `metadata.name` and `metadata.namespace`, by group, version and plural. A field
/// without a path is one that the apiserver accepts but never fills.
pub const TABLE: &[(&str, &str, &str, &[Field])] = &[
    (
        "",
        "v1",
        "events",
        &[
            field!("involvedObject.apiVersion"),
            field!("involvedObject.fieldPath"),
            field!("involvedObject.kind"),
            field!("involvedObject.name"),
            field!("involvedObject.namespace"),
            field!("involvedObject.resourceVersion"),
            field!("involvedObject.uid"),
            field!("reason"),
            field!("reportingComponent"),
            field!("source", ["source.component", "reportingComponent"], ""),
            field!("type"),
        ],
    ),
    ("", "v1", "namespaces", &[field!("status.phase")]),
    ("", "v1", "nodes", &[field!("spec.unschedulable", ["spec.unschedulable"], "false")]),
    (
        "",
        "v1",
        "pods",
        &[
            field!("spec.host", ["spec.nodeName"], ""),
            field!("spec.hostNetwork", ["spec.hostNetwork"], "false"),
            field!("spec.nodeName"),
            field!("spec.restartPolicy"),
            field!("spec.schedulerName"),
            field!("spec.serviceAccountName"),
            field!("status.nominatedNodeName"),
            field!("status.phase"),
            field!("status.podIP"),
            field!("status.podIPs", [], ""),
        ],
    ),
    ("", "v1", "replicationcontrollers", &[field!("status.replicas", ["status.replicas"], "0")]),
    ("", "v1", "secrets", &[field!("type")]),
    ("", "v1", "services", &[field!("spec.clusterIP"), field!("spec.type")]),
    ("batch", "v1", "jobs", &[field!("status.successful", ["status.succeeded"], "0")]),
    ("certificates.k8s.io", "v1", "certificatesigningrequests", &[field!("spec.signerName")]),
    ("resource.k8s.io", "v1", "resourceslices", &[field!("spec.driver"), field!("spec.nodeName")]),
];

/// Whether Kubernetes 1.`minor` refuses a field that the table has.
pub fn is_too_new(resource: &Resource, field: &str, minor: u32) -> bool {
    minor < 31 && resource.is_core("services") && fields_of(resource).iter().any(|it| it.name == field)
}

/// Gives the fields that `TABLE` has for a resource.
pub fn fields_of(resource: &Resource) -> &'static [Field] {
    let is_it =
        |group, version, plural| resource.group == group && resource.version == version && resource.plural == plural;
    TABLE.iter().find(|&&(group, version, plural, _)| is_it(group, version, plural)).map_or(&[], |row| row.3)
}
