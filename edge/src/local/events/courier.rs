//! Takes waiting Events to the cluster, one at a time and each as its writer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Failure, Reply, Request};
use tokio::time::{Instant, sleep};

use super::Events;
use super::queue::{Change, Serial, Waiting};
use crate::auth::{self, Caller, TokenHash};
use crate::local::authorizer::Asker;
use crate::local::kept::Unwritten;
use crate::serve::access::{self, Attributes};

/// After a connection the replica catches up first. The start is drawn from this.
const HEAD_START_MS: std::ops::Range<u64> = 1000..4000;
const PAUSE: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(150);
/// An Event on which the apiserver fails so often must not hold up the rest for ever.
const MAX_FAILURES: u32 = 10;
/// For a writer whose tokens have all expired in the outage. A pod gets its next within minutes.
const TOKEN_WAIT: Duration = Duration::from_secs(3600);

/// What an attempt has come to.
#[derive(Debug, PartialEq)]
enum Fate {
    Arrived,
    Refused(String),
    /// Its token is no longer valid.
    Unauthorized,
    /// The apiserver has failed on it.
    Failed(String),
    /// It says nothing of the Event.
    Later,
}

impl Fate {
    fn of(attempt: &Result<Reply, Failure>) -> Self {
        let reply = match attempt {
            Ok(reply) | Err(Failure::Answer(reply)) => reply,
            Err(_) => return Self::Later,
        };
        match reply.code {
            200..300 => Self::Arrived,
            401 => Self::Unauthorized,
            408 | 429 | 502..=504 => Self::Later,
            500.. => Self::Failed(reply.message()),
            _ => Self::Refused(reply.message()),
        }
    }
}

pub struct Courier {
    events: Arc<Events>,
    /// On this connection.
    invalid_tokens: BTreeSet<TokenHash>,
    /// The Event that the apiserver has last failed on, and how often.
    failures: (Serial, u32),
    has_logged_refusal: bool,
}

impl Courier {
    /// Begins anew with each connection.
    pub async fn run(events: Arc<Events>) {
        let mut terms = events.authorizer.upstream.link.terms();
        loop {
            let is_connected = terms.borrow_and_update().is_some();
            let courier = Self {
                events: events.clone(),
                invalid_tokens: BTreeSet::new(),
                failures: (0, 0),
                has_logged_refusal: false,
            };
            tokio::select! {
                () = courier.deliver_all(), if is_connected => {}
                changed = terms.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn deliver_all(mut self) {
        let (events, backoff) = (self.events.clone(), ExponentialBuilder::new().with_max_delay(LONGEST_RETRY));
        let backoff = backoff.with_jitter().without_max_times();
        let (mut written, mut catalogs) = (events.queue.changes(), events.authorizer.upstream.replica.changes());
        let (mut pauses, mut stranded_since) = (backoff.build(), None);
        sleep(Duration::from_millis(fastrand::u64(HEAD_START_MS))).await;
        loop {
            let (next, oldest) = self.next();
            match (next, oldest) {
                (Some((serial, waiting, credential)), _) => {
                    if self.deliver(serial, waiting, credential).await {
                        pauses = backoff.build();
                        sleep(PAUSE).await;
                    } else {
                        sleep(pauses.next().unwrap_or(LONGEST_RETRY)).await;
                    }
                }
                (None, Some(serial)) => {
                    let deadline = *stranded_since.get_or_insert_with(Instant::now) + TOKEN_WAIT;
                    tokio::select! {
                        () = tokio::time::sleep_until(deadline) => self.drop(serial, "its writer has no valid token").await,
                        _ = written.changed() => {}
                        _ = catalogs.changed() => sleep(Duration::from_secs(1)).await,
                    }
                }
                (None, None) => {
                    stranded_since = None;
                    let _ = written.changed().await;
                }
            }
        }
    }

    /// The oldest Event that can be sent, and the oldest of all.
    fn next(&self) -> (Option<(Serial, Waiting, Credential)>, Option<Serial>) {
        let (queue, catalog) = (self.events.queue.read(), self.events.authorizer.upstream.replica.catalog());
        let credential_of = |writer: &str| {
            let newest = catalog.credential(&Caller::from_stored_name(writer));
            let is_valid =
                |it: &Credential| it.token().is_none_or(|it| !self.invalid_tokens.contains(&auth::hash_of(it)));
            newest.into_iter().chain(queue.token_of(writer).map(Credential::bearer)).find(is_valid)
        };
        let ready = queue.first(|writer| credential_of(writer).is_some());
        let ready = ready.and_then(|(serial, it)| credential_of(&it.writer).map(|credential| (serial, it, credential)));
        (ready, queue.first(|_| true).map(|(serial, _)| serial))
    }

    /// False if the next attempt is to wait.
    async fn deliver(&mut self, serial: Serial, waiting: Waiting, credential: Credential) -> bool {
        let asker = Asker { caller: Caller::from_stored_name(&waiting.writer), credential };
        match self.attempt(&waiting, &asker).await {
            Fate::Arrived => {
                self.events.recent.lock().remember(&asker.caller, &waiting.event);
                self.settle(Change::delivered(serial)).await;
            }
            Fate::Refused(why) => self.drop(serial, &why).await,
            Fate::Unauthorized => {
                return asker.credential.token().is_some_and(|it| self.invalid_tokens.insert(auth::hash_of(it)));
            }
            Fate::Failed(why) if self.failures == (serial, MAX_FAILURES - 1) => self.drop(serial, &why).await,
            Fate::Failed(_) => {
                self.failures = (serial, if self.failures.0 == serial { self.failures.1 + 1 } else { 1 });
                return false;
            }
            Fate::Later => return false,
        }
        true
    }

    async fn attempt(&self, waiting: &Waiting, asker: &Asker) -> Fate {
        let authorizer = &self.events.authorizer;
        let mut sent = self.send(waiting, asker).await;
        if sent.as_ref().is_err_and(|why| why.code() == 403) {
            if access::check_ready(&authorizer.upstream).await.is_err() {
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
        let created =
            self.events.exchange(request("POST", collection, "application/json", group.to_json(&event))).await?;
        match created.code {
            409 if event.occurrences() == 1 => Ok(Reply { code: 200, ..created }),
            409 => {
                let repeats = group.repeats_of(&event).to_string().into();
                self.events.exchange(request("PATCH", &path, "application/merge-patch+json", repeats)).await
            }
            _ => Ok(created),
        }
    }

    async fn drop(&mut self, serial: Serial, why: &str) {
        if !std::mem::replace(&mut self.has_logged_refusal, true) {
            let reason = holdfast_common::process::one_line(&format!("{why:.300}"));
            tracing::warn!(reason, "an Event that has waited is dropped; further ones are only counted");
        }
        self.settle(Change::refused(serial)).await;
    }

    async fn settle(&self, change: Change) {
        let _ = self.events.queue.change(Unwritten::Holds, |queue| Ok((queue.entries(change, None)?, ()))).await;
    }
}
