//! Watches. Each is a cursor into its subscription's log, so it holds no events of its own.

use std::time::Duration;

use holdfast_proto::api::status::Status;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::{Credential, Reply, Verb};
use tokio::time::Instant;

use super::Metaserver;
use super::options::WatchOptions;
use super::render::Renderer;
use super::respond::{self, Response};
use crate::auth::{Caller, TokenHash};
use crate::replica::Catalog;
use crate::replica::reading::cursor::{Cursor, Notice, Scan};
use crate::store;
use crate::store::rows::State;

pub const MAX_WATCHES: usize = 2048;
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// A watch that fails is a 200 with one event.
pub fn refusal(reply: &Reply) -> Response {
    respond::json(error_event(reply.body.trim_ascii_end()))
}

fn error_event(status: &[u8]) -> Vec<u8> {
    [br#"{"type":"ERROR","object":"#, status, b"}\n"].concat()
}

#[derive(PartialEq)]
enum Progress {
    More,
    UpToDate,
    /// The client is to ask again, and so learn why.
    Over,
}

struct Watch {
    caller: Caller,
    token: Option<TokenHash>,
    cursor: Cursor,
    /// The initial events, while they last.
    initial: Option<Scan>,
    renderer: Renderer,
    options: WatchOptions,
}

impl Watch {
    fn needs_store(&self, catalog: &Catalog) -> bool {
        let subscription = catalog.subscriptions.get(&self.cursor.subscription.id);
        self.initial.is_some() || subscription.is_some_and(|it| self.cursor.is_behind(it))
    }

    fn step(&mut self, catalog: &Catalog) -> store::Result<Progress> {
        let Self { caller, token, cursor, initial, renderer, options } = self;
        let Some(subscription) = catalog.subscriptions.get(&cursor.subscription.id) else { return Ok(Progress::Over) };
        // The grant goes with its resource, but the deletions are still due.
        let closed = subscription.head.state() == State::Closed;
        let allowed = catalog.allows(caller, Verb::Watch, &cursor.scope)
            && token.is_none_or(|token| catalog.tokens.contains_key(&token));
        if !(allowed || closed) || subscription.is_superseded(catalog, &cursor.scope) {
            return Ok(Progress::Over);
        }
        subscription.read.set();
        if let Some(scan) = initial {
            cursor.list(scan, |record| Ok(renderer.event("ADDED", record)?))?;
            if initial.take_if(|scan| scan.done).is_some() && options.marks_end {
                renderer.bookmark(cursor.version, true);
            }
            return Ok(Progress::More);
        }
        let more = cursor.watch(subscription, |notice| {
            match notice {
                Notice::Added(record) => renderer.event("ADDED", record)?,
                Notice::Modified(record) => renderer.event("MODIFIED", record)?,
                Notice::Deleted(record) => renderer.event("DELETED", record)?,
                Notice::CaughtUp(version) if options.bookmarks => renderer.bookmark(version, false),
                Notice::CaughtUp(_) => {}
            }
            Ok(())
        })?;
        Ok(match (more, closed) {
            (true, _) => Progress::More,
            (false, true) => Progress::Over,
            (false, false) => Progress::UpToDate,
        })
    }
}

impl Metaserver {
    pub(super) fn watch(
        &self,
        caller: Caller,
        credential: &Credential,
        cursor: Cursor,
        renderer: Renderer,
        options: WatchOptions,
    ) -> store::Result<Response> {
        let Ok(place) = self.watches.clone().try_acquire_owned() else {
            return Ok(respond::reply(
                Status::too_many(format!("this edge has {MAX_WATCHES} watches open, its limit")).into(),
            ));
        };
        let initial = options.initial_events.then(|| cursor.scan(None, None)).transpose()?;
        let token = credential.token().map(|token| sha256(token.as_bytes()));
        let hold = self.replica.catalog().holds.add(caller.clone(), cursor.scope.clone());
        let mut watch = Watch { caller, token, cursor, initial, renderer, options };
        let (replica, mut changes) = (self.replica.clone(), self.replica.changes());
        let link = self.link.clone();
        let deadline = Instant::now() + options.timeout.unwrap_or(LONGEST).min(LONGEST);
        Ok(respond::json_stream(async_stream::stream! {
            let _held = (place, hold);
            let mut alarm = std::pin::pin!(tokio::time::sleep_until(deadline.min(Instant::now() + BOOKMARK_INTERVAL)));
            loop {
                let catalog = changes.borrow_and_update().clone();
                let needs_store = watch.needs_store(&catalog);
                let step = move || (watch.step(&catalog), watch);
                let stepped;
                (stepped, watch) = if needs_store { replica.read(step).await } else { step() };
                let mut progress = stepped.unwrap_or_else(|error| {
                    replica.report(watch.cursor.subscription.id, &error);
                    watch.renderer.out.extend(error_event(&Status::expired(format!("the watch cannot go on: {error}")).to_json()));
                    Progress::Over
                });
                if progress == Progress::UpToDate && alarm.deadline() <= Instant::now() {
                    if options.bookmarks {
                        watch.renderer.bookmark(watch.cursor.version, false);
                    }
                    if deadline <= Instant::now() {
                        progress = Progress::Over;
                    }
                    alarm.as_mut().reset(deadline.min(Instant::now() + BOOKMARK_INTERVAL));
                }
                if !watch.renderer.out.is_empty() {
                    yield Ok(watch.renderer.take().into());
                }
                match progress {
                    Progress::Over => break,
                    Progress::More => {}
                    Progress::UpToDate => {
                        tokio::select! {
                            changed = changes.changed() => if changed.is_err() { break },
                            () = &mut alarm => {}
                        }
                        // No event reaches a store that cannot be written, but the client's next watch is forwarded.
                        if changes.borrow().fault.is_some() && link.why_unusable().is_none() {
                            break;
                        }
                    }
                }
            }
        }))
    }
}
