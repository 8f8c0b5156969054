//! How a waiting Event reaches the cluster.

use std::time::Duration;

use holdfast_proto::api::json::scalar;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Failure, Reply, Request};

use super::Events;
use super::hints::Hint;
use super::queue::Waiting;
use crate::authz::{Asker, Attributes};
use crate::objects::patch::STRATEGIC;
use crate::outbox::Delivery;

impl Delivery for Events {
    type Item = Waiting;
    /// How long the apiserver keeps an Event by default.
    const RECORDS_LAST: Duration = Duration::from_secs(3600);

    fn attributes(waiting: &Waiting) -> Attributes {
        Attributes::new("create", &waiting.group().resource(), &waiting.event.metadata.namespace, "")
    }

    async fn before_sending(&self, waiting: &Waiting) {
        self.hint(Hint::Sent, &waiting.event.metadata.namespace, &waiting.event.metadata.name).await;
    }

    /// Its name makes a second create harmless. If the cluster has it already, only its repeats are news.
    async fn send(&self, waiting: &Waiting, asker: &Asker) -> Result<Reply, Failure> {
        let (group, event) = (waiting.group(), waiting.whole());
        let path = Scope::all(group.resource(), Some(&event.metadata.namespace)).object_path(&event.metadata.name);
        let request = |method: &str, target: &str, content_type: &str, body: Vec<u8>| Request {
            credential: Some(asker.credential.clone()),
            method: method.into(),
            target: target.into(),
            body: body.into(),
            // The rest of the Event need not come back.
            accept: "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io,application/json".into(),
            content_type: content_type.into(),
            user_agent: waiting.user_agent.clone(),
            has_waited: true,
            ..Request::default()
        };
        let collection = path.rsplit_once('/').unwrap_or_default().0;
        let (content_type, body) = group.encode(&event);
        let created = self.exchange(request("POST", collection, content_type, body)).await?;
        if created.code != 409 {
            return Ok(created);
        }
        match waiting.patch_for_earlier_copy() {
            Some(patch) => self.exchange(request("PATCH", &path, STRATEGIC, patch.to_string().into())).await,
            None => Ok(Reply { code: 200, ..created }),
        }
    }

    fn arrived(&self, mut waiting: Waiting, asker: &Asker, reply: &Reply) -> Option<Waiting> {
        let field = |path| scalar(&reply.body, path).unwrap_or_default();
        waiting.event.metadata.uid = field("metadata.uid");
        waiting.event.metadata.resource_version = field("metadata.resourceVersion");
        self.recent.lock().remember(&asker.caller, &waiting.event);
        waiting.into_record()
    }
}
