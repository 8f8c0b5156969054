//! What kube-apiserver refuses in an Event. `events.k8s.io` has more rules than the core group.

use holdfast_proto::api::labels::is_key;
use holdfast_proto::api::status::Status;

use super::group::Group;
use crate::objects::validation::{BAD_KEY, Causes, Names};
use crate::objects::{Event, Kind, to_utf8};

const MAX_WORD: usize = 128;
const MAX_MESSAGE: usize = 1024;
const STANDARD_FINALIZERS: [&str; 3] = ["kubernetes", "orphan", "foregroundDeletion"];

/// Refuses an Event that the apiserver would refuse. `old` is the Event that a patch has made this one of.
pub fn validate(group: Group, event: &Event, old: Option<&Event>) -> Result<(), Status> {
    let mut causes = Causes::default();
    check_content(&mut causes, event);
    let is_strict_create = group == Group::Events && old.is_none();
    causes.check_metadata(&event.metadata, if is_strict_create { Names::Subdomain } else { Names::PathSegment });
    if let Some(old) = old {
        causes.check_metadata_update(&old.metadata, &event.metadata);
    }
    if group == Group::Events {
        for finalizer in &event.metadata.finalizers {
            let is_known = finalizer.contains('/') || STANDARD_FINALIZERS.contains(&finalizer.as_str());
            causes.check(is_known, "metadata.finalizers", finalizer, "must have a domain, or be a standard one");
        }
        if let Some(series) = event.series.as_ref().filter(|_| old.is_none_or(|old| old.series != event.series)) {
            causes.check(series.count >= 2, "series.count", series.count, "should be at least 2");
            causes.require(series.last_observed_time.is_some(), "series.lastObservedTime");
        }
        match old {
            None => check_strict_create(&mut causes, event),
            Some(old) => check_strict_update(&mut causes, old, event),
        }
    }
    causes.finish(&group.resource().group, Event::KIND, &event.metadata.name)
}

/// The rules of both groups. They are stricter for an Event that has `eventTime`.
fn check_content(causes: &mut Causes, event: &Event) {
    let namespace = event.metadata.namespace.as_str();
    let involved = event.involved_object.namespace.as_str();
    let is_in_place = match (involved, event.event_time) {
        ("", None) => namespace == "default",
        ("", Some(_)) => ["default", "kube-system"].contains(&namespace),
        (_, None) => namespace == involved,
        (_, Some(_)) => true,
    };
    causes.check(is_in_place, "involvedObject.namespace", involved, "does not match event.namespace");
    if event.event_time.is_none() {
        return;
    }
    causes.check(is_key(&event.reporting_component), "reportingController", &event.reporting_component, BAD_KEY);
    for (field, text) in
        [("reportingInstance", &event.reporting_instance), ("action", &event.action), ("reason", &event.reason)]
    {
        causes.require(!text.is_empty(), field);
        causes.check(text.len() <= MAX_WORD, field, "", &format!("can have at most {MAX_WORD} bytes"));
    }
    causes.check(event.message.len() <= MAX_MESSAGE, "message", "", &format!("can have at most {MAX_MESSAGE} bytes"));
}

fn check_strict_create(causes: &mut Causes, event: &Event) {
    causes.require(event.event_time.is_some(), "eventTime");
    causes.check(
        ["Normal", "Warning"].contains(&event.r#type.as_str()),
        "type",
        &event.r#type,
        "must be Normal or Warning",
    );
    for (field, is_unset) in [
        ("firstTimestamp", event.first_timestamp.is_none()),
        ("lastTimestamp", event.last_timestamp.is_none()),
        ("count", event.count == 0),
        ("source", event.source == Default::default()),
    ] {
        causes.check(is_unset, field, "", "needs to be unset");
    }
}

/// Only the metadata and the series may change.
fn check_strict_update(causes: &mut Causes, old: &Event, new: &Event) {
    causes.check_unchanged("involvedObject", &old.involved_object, &new.involved_object);
    causes.check_unchanged("reason", to_utf8(&old.reason), to_utf8(&new.reason));
    causes.check_unchanged("message", to_utf8(&old.message), to_utf8(&new.message));
    causes.check_unchanged("source", &old.source, &new.source);
    causes.check_unchanged("firstTimestamp", old.first_timestamp, new.first_timestamp);
    causes.check_unchanged("lastTimestamp", old.last_timestamp, new.last_timestamp);
    causes.check_unchanged("count", old.count, new.count);
    causes.check_unchanged("type", &old.r#type, &new.r#type);
    causes.check_unchanged("eventTime", old.event_time, new.event_time);
    causes.check_unchanged("action", to_utf8(&old.action), to_utf8(&new.action));
    causes.check_unchanged("related", &old.related, &new.related);
    causes.check_unchanged("reportingController", &old.reporting_component, &new.reporting_component);
    causes.check_unchanged("reportingInstance", to_utf8(&old.reporting_instance), to_utf8(&new.reporting_instance));
}
