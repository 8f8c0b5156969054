//! What kube-apiserver refuses in any object's metadata, and the 422 that says so.

use std::fmt::Debug;

use holdfast_proto::api::labels::{check_subdomain, is_key, is_subdomain, is_value};
use holdfast_proto::api::scope::is_segment;
use holdfast_proto::api::status::{Details, FieldCause, MAX_CAUSES, Status};

use super::meta::{Metadata, Owner};

/// The complaint about a key, such as a label's, that is malformed.
pub const BAD_KEY: &str =
    "must be a name of at most 63 letters, digits, '-', '_' and '.', perhaps after a domain and '/'";
/// The apiserver's words for a write that names an old version.
pub const MODIFIED: &str =
    "the object has been modified; please apply your changes to the latest version and try again";
const BAD_VALUE: &str = "must be at most 63 letters, digits, '-', '_' and '.'";

/// What a kind's names must be.
#[derive(Clone, Copy, PartialEq)]
pub enum Names {
    Subdomain,
    PathSegment,
}

impl Names {
    fn check(self, name: &str) -> Result<(), &'static str> {
        match self {
            Self::Subdomain => check_subdomain(name),
            Self::PathSegment if is_segment(name) => Ok(()),
            Self::PathSegment => Err("may not be '.' or '..', or contain '/' or '%'"),
        }
    }

    fn check_prefix(self, prefix: &str) -> Result<(), &'static str> {
        match (self, prefix.strip_suffix('-')) {
            // The apiserver takes a letter for a '-' at the end, and for the byte before it too.
            (Self::Subdomain, Some(rest)) if !rest.is_empty() => {
                self.check(&format!("{}a", rest.get(..rest.len() - 1).unwrap_or(rest)))
            }
            (Self::Subdomain, _) => self.check(prefix),
            (Self::PathSegment, _) => self.check(&format!("{prefix}a")),
        }
    }
}

/// The first things that are wrong with an object.
#[derive(Default)]
pub struct Causes(Vec<FieldCause>);

impl Causes {
    fn add(&mut self, reason: &str, field: &str, message: String) {
        if self.0.len() < MAX_CAUSES {
            self.0.push(FieldCause { reason: reason.into(), message, field: field.into() });
        }
    }

    /// Notes that `value` is invalid, unless the condition `holds`.
    pub fn check(&mut self, holds: bool, field: &str, value: impl Debug, why: &str) {
        if !holds {
            self.add("FieldValueInvalid", field, format!("Invalid value: {:.260}: {why}", format!("{value:?}")));
        }
    }

    /// Notes that a field is missing, unless it `is_present`.
    pub fn require(&mut self, is_present: bool, field: &str) {
        if !is_present {
            self.add("FieldValueRequired", field, "Required value".into());
        }
    }

    /// Notes a change of a field that is immutable.
    pub fn check_unchanged<T: PartialEq + Debug>(&mut self, field: &str, old: T, new: T) {
        self.check(old == new, field, new, "field is immutable");
    }

    /// Notes what is wrong with an object's metadata.
    pub fn check_metadata(&mut self, metadata: &Metadata, names: Names) {
        let Metadata { name, generate_name, namespace, generation, .. } = metadata;
        if let (false, Err(why)) = (generate_name.is_empty(), names.check_prefix(generate_name)) {
            self.check(false, "metadata.generateName", generate_name, why);
        }
        if name.is_empty() {
            self.add("FieldValueRequired", "metadata.name", "Required value: name or generateName is required".into());
        } else if let Err(why) = names.check(name) {
            self.check(false, "metadata.name", name, why);
        }
        let is_label = is_subdomain(namespace) && namespace.len() <= 63 && !namespace.contains('.');
        self.check(is_label, "metadata.namespace", namespace, "must be at most 63 lower-case letters, digits and '-'");
        self.check(*generation >= 0, "metadata.generation", generation, "must be greater than or equal to 0");
        for (key, value) in &metadata.labels {
            self.check(is_key(key), "metadata.labels", key, BAD_KEY);
            self.check(is_value(value), "metadata.labels", value, BAD_VALUE);
        }
        for key in metadata.annotations.keys() {
            self.check(is_key(&key.to_ascii_lowercase()), "metadata.annotations", key, BAD_KEY);
        }
        self.check_owners(&metadata.owner_references);
        for finalizer in &metadata.finalizers {
            self.check(is_key(finalizer), "metadata.finalizers", finalizer, BAD_KEY);
        }
        let has_both = ["orphan", "foregroundDeletion"].iter().all(|it| metadata.finalizers.contains(&it.to_string()));
        self.check(!has_both, "metadata.finalizers", "orphan", "cannot be set together with foregroundDeletion");
    }

    fn check_owners(&mut self, owners: &[Owner]) {
        const FIELD: &str = "metadata.ownerReferences";
        for Owner { api_version, kind, name, uid, .. } in owners {
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            let has_version = !version.is_empty() && !version.contains('/');
            self.check(has_version, &format!("{FIELD}.apiVersion"), api_version, "version must not be empty");
            for (member, value) in [("kind", kind), ("name", name), ("uid", uid)] {
                self.check(!value.is_empty(), &format!("{FIELD}.{member}"), value, "must not be empty");
            }
            self.check(
                (group, version, kind.as_str()) != ("", "v1", "Event"),
                FIELD,
                name,
                "an Event cannot be an owner",
            );
        }
        let controllers = owners.iter().filter(|owner| owner.controller == Some(true)).count();
        self.check(controllers < 2, FIELD, controllers, "only one can be the controller");
    }

    /// Notes what an update may not change in the metadata.
    pub fn check_metadata_update(&mut self, old: &Metadata, new: &Metadata) {
        let is_added = |finalizer: &String| !old.finalizers.contains(finalizer);
        if old.deletion_timestamp.is_some() && new.finalizers.iter().any(is_added) {
            let why = "Forbidden: no new finalizers can be added if the object is being deleted";
            self.add("FieldValueForbidden", "metadata.finalizers", why.into());
        }
        self.check_unchanged("metadata.uid", &old.uid, &new.uid);
        self.check_unchanged("metadata.deletionTimestamp", old.deletion_timestamp, new.deletion_timestamp);
        self.check_unchanged(
            "metadata.deletionGracePeriodSeconds",
            old.deletion_grace_period_seconds,
            new.deletion_grace_period_seconds,
        );
    }

    /// Gives the 422, if anything has been noted.
    pub fn finish(self, group: &str, kind: &str, name: &str) -> Result<(), Status> {
        if self.0.is_empty() {
            return Ok(());
        }
        Err(Status::invalid(Details { name: name.into(), group: group.into(), kind: kind.into(), causes: self.0 }))
    }
}

/// Refuses a body whose namespace differs from that of the path. It may be left out.
pub fn check_namespace(sent: &Metadata, namespace: &str) -> Result<(), Status> {
    if ["", namespace].contains(&sent.namespace.as_str()) {
        return Ok(());
    }
    Err(Status::bad_request("the namespace of the provided object does not match the namespace sent on the request"))
}

/// Refuses a body whose name differs from that of the path.
pub fn check_name(sent: &Metadata, name: &str) -> Result<(), Status> {
    if sent.name == name {
        return Ok(());
    }
    Err(Status::bad_request(format!(
        "the name of the object ({:.300}) does not match the name on the URL ({name})",
        sent.name
    )))
}

/// Gives the number in a `resourceVersion`, where none is 0.
pub fn parse_version(text: &str) -> Result<u64, Status> {
    let version = if text.is_empty() { Some(0) } else { text.parse().ok().filter(|_| !text.starts_with('+')) };
    version.ok_or_else(|| Status::new(500, "", format!("the resourceVersion {text:?} is no number")))
}

/// Refuses a new object that has a version, as the apiserver's storage does after validation. It overlooks a version
/// that is no number.
pub fn check_unversioned(sent: &Metadata) -> Result<(), Status> {
    match parse_version(&sent.resource_version) {
        Ok(1..) => Err(Status::new(500, "", "resourceVersion should not be set on objects to be created")),
        _ => Ok(()),
    }
}
