//! Takes waiting Events to the cluster, one at a time and each as its writer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::json::scalar;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Failure, Reply, Request};
use holdfast_replica::auth::{self, Caller, TokenHash};
use tokio::time::{Instant, sleep, timeout_at};

use super::Events;
use super::hints::Hint;
use super::queue::{Change, Queue, Serial, Waiting};
use super::retries::{Retries, pause};
use crate::authz::{Asker, Attributes, review};
use crate::ledger::Unwritten;
use crate::objects::patch::STRATEGIC;

/// After a connection the replica catches up first. The start is drawn from this.
const HEAD_START_MS: std::ops::Range<u64> = 1000..4000;
const PAUSE: Duration = Duration::from_millis(25);
/// While Events wait and none can be sent.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// For a writer whose tokens have all expired in the outage. A pod gets its next within minutes.
const TOKEN_WAIT: Duration = Duration::from_secs(3600);
/// How long the apiserver keeps an Event by default.
const EVENT_TTL: Duration = Duration::from_secs(3600);

/// What an attempt has come to.
#[derive(Debug, PartialEq)]
enum Fate {
    /// With the UID and the version that the cluster has given it, if the reply has them.
    Arrived {
        uid: String,
        version: String,
    },
    Refused(String),
    /// Its token is no longer valid.
    Unauthorized,
    /// The apiserver has failed on it.
    Failed(String),
    /// It says nothing of the Event. The cause may be its writer's alone.
    Later,
    /// The hub has too many backlogs to pass on.
    Crowded,
}

impl Fate {
    fn of(attempt: &Result<Reply, Failure>) -> Self {
        let reply = match attempt {
            Ok(reply) | Err(Failure::Answer(reply)) => reply,
            Err(Failure::Limit(_)) => return Self::Crowded,
            Err(_) => return Self::Later,
        };
        let field = |path| scalar(&reply.body, path).unwrap_or_default();
        match reply.code {
            200..300 => Self::Arrived { uid: field("metadata.uid"), version: field("metadata.resourceVersion") },
            401 => Self::Unauthorized,
            408 | 429 | 502..=504 => Self::Later,
            500.. => Self::Failed(reply.message()),
            _ => Self::Refused(reply.message()),
        }
    }
}

/// What is known of the Events that wait. It lasts until none does.
#[derive(Default)]
struct Progress {
    invalid_tokens: BTreeSet<TokenHash>,
    retries: Retries,
    /// How often in a row there has been no room.
    crowded: u32,
    /// For how long, with the link up, Events have waited for a token.
    stranded: Duration,
    has_logged_refusal: bool,
}

pub struct EventSender {
    events: Arc<Events>,
    progress: Progress,
    /// When the Events that have arrived so far will have expired.
    expiry: Instant,
}

impl EventSender {
    pub async fn run(events: Arc<Events>) {
        let mut terms = events.authorizer.upstream.link.terms();
        let mut sender = Self { events, progress: Progress::default(), expiry: Instant::now() + EVENT_TTL };
        loop {
            let is_connected = terms.borrow_and_update().is_some();
            tokio::select! {
                () = sender.deliver_all(), if is_connected => {}
                changed = terms.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn deliver_all(&mut self) {
        let mut written = self.events.queue.changes();
        self.progress.retries.start_over();
        // An apiserver that was starting may have refused good ones.
        self.progress.invalid_tokens.clear();
        sleep(Duration::from_millis(fastrand::u64(HEAD_START_MS))).await;
        loop {
            if self.events.queue.read().len() == 0 {
                self.progress = Progress::default();
                if timeout_at(self.expiry, written.changed()).await.is_err() {
                    self.expiry = Instant::now() + EVENT_TTL;
                    self.settle(Queue::forget_arrived).await;
                }
            } else if let Some((serial, waiting, credential)) = self.next() {
                self.deliver(serial, waiting, credential).await;
                sleep(self.progress.crowded.checked_sub(1).map_or(PAUSE, pause)).await;
            } else {
                self.wait_for_a_token().await;
            }
        }
    }

    /// The newest that the edge knows of, or else the one that the writer has used.
    fn credential_of(&self, writer: &str, queue: &Queue) -> Option<Credential> {
        let newest = self.events.authorizer.upstream.replica.catalog().credential(&Caller::from_stored_name(writer));
        let is_invalid = |token: &str| self.progress.invalid_tokens.contains(&auth::hash_of(token));
        let mut credentials = newest.into_iter().chain(queue.token_of(writer).map(Credential::bearer));
        credentials.find(|credential| !credential.token().is_some_and(is_invalid))
    }

    /// The oldest Event that can be sent now.
    fn next(&self) -> Option<(Serial, Waiting, Credential)> {
        let (queue, now) = (self.events.queue.read(), Instant::now());
        let (serial, waiting) = queue.first(|writer, namespace| {
            self.progress.retries.is_due(writer, namespace, now) && self.credential_of(writer, &queue).is_some()
        })?;
        self.credential_of(&waiting.writer, &queue).map(|credential| (serial, waiting, credential))
    }

    async fn wait_for_a_token(&mut self) {
        let stranded = {
            let queue = self.events.queue.read();
            queue.first(|writer, _| self.credential_of(writer, &queue).is_none())
        };
        match stranded {
            Some((serial, _)) if self.progress.stranded >= TOKEN_WAIT => {
                return self.drop(serial, "its writer has no valid token").await;
            }
            Some(_) => self.progress.stranded += LOOK_AGAIN,
            None => self.progress.stranded = Duration::ZERO,
        }
        sleep(LOOK_AGAIN).await;
    }

    async fn deliver(&mut self, serial: Serial, mut waiting: Waiting, credential: Credential) {
        let metadata = &waiting.event.metadata;
        self.events.hint(Hint::Sent, &metadata.namespace, &metadata.name).await;
        if !self.events.queue.read().has(serial) {
            return;
        }
        let asker = Asker { caller: Caller::from_stored_name(&waiting.writer), credential };
        let fate = self.attempt(&waiting, &asker).await;
        let Progress { retries, invalid_tokens, crowded, .. } = &mut self.progress;
        *crowded = if fate == Fate::Crowded { crowded.saturating_add(1) } else { 0 };
        match (fate, asker.credential.token()) {
            (Fate::Arrived { uid, version }, _) => {
                waiting.event.metadata.uid = uid;
                waiting.event.metadata.resource_version = version;
                retries.end(&waiting);
                self.events.recent.lock().remember(&asker.caller, &waiting.event);
                self.expiry = Instant::now() + EVENT_TTL;
                self.settle(move |queue| queue.arrive(serial, waiting)).await;
            }
            (Fate::Refused(why), _) => self.drop(serial, &why).await,
            (Fate::Failed(why), _) if retries.note_failure(serial, &waiting) => self.drop(serial, &why).await,
            (Fate::Unauthorized, Some(token)) => _ = invalid_tokens.insert(auth::hash_of(token)),
            (Fate::Unauthorized | Fate::Failed(_) | Fate::Later, _) => retries.put_off(&waiting, Instant::now()),
            (Fate::Crowded, _) => {}
        }
    }

    async fn attempt(&self, waiting: &Waiting, asker: &Asker) -> Fate {
        let authorizer = &self.events.authorizer;
        let mut sent = self.send(waiting, asker).await;
        if sent.as_ref().is_err_and(|why| why.code() == 403) {
            if review::check_ready(&authorizer.upstream).await.is_err() {
                return Fate::Later;
            }
            let create = Attributes::new("create", &waiting.group().resource(), &waiting.event.metadata.namespace, "");
            authorizer.doubt(asker, &create).await;
            sent = self.send(waiting, asker).await;
        }
        Fate::of(&sent)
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
        let created = self.events.exchange(request("POST", collection, content_type, body)).await?;
        if created.code != 409 {
            return Ok(created);
        }
        match waiting.patch_for_earlier_copy() {
            Some(patch) => self.events.exchange(request("PATCH", &path, STRATEGIC, patch.to_string().into())).await,
            None => Ok(Reply { code: 200, ..created }),
        }
    }

    async fn drop(&mut self, serial: Serial, why: &str) {
        if !std::mem::replace(&mut self.progress.has_logged_refusal, true) {
            let reason = holdfast_common::process::one_line(&format!("{why:.300}"));
            tracing::warn!(reason, "an Event that has waited is dropped; further ones are only counted");
        }
        self.settle(move |_| Change::refused(serial)).await;
    }

    async fn settle(&self, change: impl FnOnce(&Queue) -> Change + Send + 'static) {
        let _ = self.events.queue.change(Unwritten::Holds, |queue| Ok((queue.entries(change(queue), None)?, ()))).await;
    }
}
