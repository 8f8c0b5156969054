//! What kube-apiserver refuses in a lease.

use holdfast_proto::api::status::Status;

use super::resource;
use crate::objects::validation::{Causes, Names, parse_version};
use crate::objects::{Kind, Lease, Metadata};

/// Refuses a lease that the apiserver would refuse. `old` is the one that it replaces.
pub fn validate(lease: &Lease, old: Option<&Lease>) -> Result<(), Status> {
    let Lease { metadata, spec } = lease;
    let mut causes = Causes::default();
    // An update is held only to the rule for the names of all kinds.
    causes.check_metadata(metadata, if old.is_some() { Names::PathSegment } else { Names::Subdomain });
    if let Some(old) = old {
        causes.check_metadata_update(&old.metadata, metadata);
    }
    if let Some(seconds) = spec.lease_duration_seconds {
        causes.check(seconds > 0, "spec.leaseDurationSeconds", seconds, "must be greater than 0");
    }
    if let Some(count) = spec.lease_transitions {
        causes.check(count >= 0, "spec.leaseTransitions", count, "must be greater than or equal to 0");
    }
    causes.finish(&resource().group, Lease::KIND, &metadata.name)
}

/// Gives the version that an update names. It must name one, so that a lease is never overwritten blindly.
pub fn version_of_update(sent: &Metadata) -> Result<u64, Status> {
    let Metadata { name, resource_version, .. } = sent;
    let version = parse_version(resource_version)?;
    let mut causes = Causes::default();
    causes.check(version > 0, "metadata.resourceVersion", 0, "must be specified for an update");
    causes.finish(&resource().group, &resource().plural, name).map(|()| version)
}
