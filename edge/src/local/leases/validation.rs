//! What kube-apiserver refuses in a lease.

use holdfast_proto::api::labels::{check_subdomain, is_key, is_value};
use holdfast_proto::api::status::{Details, FieldCause, Status};

use super::resource;
use crate::objects::{Kind, Lease, Metadata};

const BAD_KEY: &str = "must be a name of at most 63 letters, digits, '-', '_' and '.', perhaps after a domain and '/'";

#[derive(Default)]
struct Causes(Vec<FieldCause>);

impl Causes {
    fn add(&mut self, reason: &str, field: &str, message: String) {
        self.0.push(FieldCause { reason: reason.into(), message, field: field.into() });
    }

    fn require(&mut self, holds: bool, field: &str, value: impl std::fmt::Debug, why: &str) {
        if !holds {
            self.add("FieldValueInvalid", field, format!("Invalid value: {value:?}: {why}"));
        }
    }

    fn check_metadata(&mut self, metadata: &Metadata) {
        if let Err(why) = check_subdomain(&metadata.name) {
            match metadata.name.is_empty() {
                true => self.add(
                    "FieldValueRequired",
                    "metadata.name",
                    "Required value: name or generateName is required".into(),
                ),
                false => self.require(false, "metadata.name", &metadata.name, why),
            }
        }
        for (key, value) in &metadata.labels {
            self.require(is_key(key), "metadata.labels", key, BAD_KEY);
            self.require(
                is_value(value),
                "metadata.labels",
                value,
                "must be at most 63 letters, digits, '-', '_' and '.'",
            );
        }
        for key in metadata.annotations.keys() {
            self.require(is_key(&key.to_ascii_lowercase()), "metadata.annotations", key, BAD_KEY);
        }
        for owner in &metadata.owner_references {
            let parts =
                [("apiVersion", &owner.api_version), ("kind", &owner.kind), ("name", &owner.name), ("uid", &owner.uid)];
            for (field, value) in parts {
                self.require(
                    !value.is_empty(),
                    &format!("metadata.ownerReferences.{field}"),
                    value,
                    "must not be empty",
                );
            }
        }
        let controllers = metadata.owner_references.iter().filter(|owner| owner.controller == Some(true)).count();
        self.require(controllers < 2, "metadata.ownerReferences", controllers, "only one can be the controller");
        for finalizer in &metadata.finalizers {
            self.require(is_key(finalizer), "metadata.finalizers", finalizer, BAD_KEY);
        }
    }

    fn check_change(&mut self, old: &Metadata, new: &Metadata) {
        let is_added = |finalizer: &String| !old.finalizers.contains(finalizer);
        if old.deletion_timestamp.is_some() && new.finalizers.iter().any(is_added) {
            let why = "Forbidden: no new finalizers can be added if the object is being deleted";
            self.add("FieldValueForbidden", "metadata.finalizers", why.into());
        }
        self.require(new.uid == old.uid, "metadata.uid", &new.uid, "field is immutable");
        let is_same = new.deletion_timestamp == old.deletion_timestamp;
        self.require(is_same, "metadata.deletionTimestamp", new.deletion_timestamp, "field is immutable");
    }
}

pub fn validate(lease: &Lease, old: Option<&Lease>) -> Result<(), Status> {
    let (Lease { metadata, spec }, mut causes) = (lease, Causes::default());
    causes.check_metadata(metadata);
    if let Some(old) = old {
        causes.check_change(&old.metadata, metadata);
    }
    if let Some(seconds) = spec.lease_duration_seconds {
        causes.require(seconds > 0, "spec.leaseDurationSeconds", seconds, "must be greater than 0");
    }
    if let Some(count) = spec.lease_transitions {
        causes.require(count >= 0, "spec.leaseTransitions", count, "must be greater than or equal to 0");
    }
    if causes.0.is_empty() {
        return Ok(());
    }
    let (name, group, kind) = (metadata.name.clone(), resource().group, Lease::KIND.into());
    Err(Status::invalid(Details { name, group, kind, causes: causes.0 }))
}

/// A lease is never overwritten blindly.
pub fn lacks_version(name: &str) -> Status {
    let mut causes = Causes::default();
    causes.require(false, "metadata.resourceVersion", 0, "must be specified for an update");
    Status::invalid(Details { name: name.into(), group: resource().group, kind: resource().plural, causes: causes.0 })
}
