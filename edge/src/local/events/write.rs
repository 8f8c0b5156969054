//! A request that writes an Event, as far as it can wait.

use holdfast_proto::api::scope::is_segment;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Request;

use super::group::{Group, MAX_EVENT};
use crate::objects::patch::Patch;
use crate::objects::{Event, Metadata};
use crate::serve::access::Attributes;
use crate::serve::source::ObjectsPath;

pub enum Action {
    Create(Box<Event>),
    Patch(Patch),
}

pub struct Write {
    pub group: Group,
    pub namespace: String,
    /// Empty if the apiserver is to make one.
    pub name: String,
    /// Or what is wrong with the body, which counts only if the apiserver cannot say so itself.
    pub action: Result<Action, Status>,
    pub attributes: Attributes,
}

impl Write {
    /// `None` for any other request.
    pub fn recognize(path: &ObjectsPath, request: &Request) -> Option<Self> {
        let (group, namespace) = (Group::of(&path.resource)?, path.namespace.clone()?);
        let Request { method, content_type, body, .. } = request;
        if path.watch || body.len() > MAX_EVENT || request.split_target().1.contains("dryRun") {
            return None;
        }
        let (verb, action) = match (method.as_str(), &path.name) {
            ("POST", None) => ("create", group.decode(content_type, body).and_then(|it| to_create(it, &namespace))),
            ("PATCH", Some(_)) => match Patch::parse(content_type, body) {
                Ok(Patch::Apply(_)) => return None,
                patch => ("patch", patch.map(Action::Patch)),
            },
            _ => return None,
        };
        let attributes = Attributes::new(verb, &path.resource, &namespace, path.name.as_deref().unwrap_or_default());
        let name = match &action {
            Ok(Action::Create(event)) => event.metadata.name.clone(),
            _ => attributes.name.clone(),
        };
        Some(Self { group, namespace, name, action, attributes })
    }
}

/// The cluster checks the rest when it gets there.
fn to_create(mut event: Event, namespace: &str) -> Result<Action, Status> {
    let Metadata { name, generate_name, namespace: sent, .. } = &event.metadata;
    if !["", namespace].contains(&sent.as_str()) {
        let why = "the namespace of the provided object does not match the namespace sent on the request";
        return Err(Status::bad_request(why));
    }
    let name = if name.is_empty() { generate_name } else { name };
    if !is_segment(name) || name.len() > 253 {
        return Err(Status::new(422, "Invalid", "an Event needs a name of at most 253 bytes, without '/' and '%'"));
    }
    event.metadata.namespace = namespace.into();
    Ok(Action::Create(event.into()))
}
