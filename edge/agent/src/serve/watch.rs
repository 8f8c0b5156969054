//! An open watch, as a step function. It is a cursor into its subscription's log, so it holds no events of its own.
//!
//! Where that cursor starts, and so where a watch resumes, is decided in `replica/reading/read.rs`.

use std::time::Duration;

use holdfast_proto::Version;
use holdfast_proto::api::json;
use holdfast_proto::api::object::Record;
use holdfast_proto::wire::Verb;
use holdfast_replica::Catalog;
use holdfast_replica::auth::{self, Caller, TokenHash};
use holdfast_replica::catalog::Hold;
use holdfast_replica::reading::cursor::{Cursor, Notice, Scan};
use holdfast_replica::reading::read::Read;
use holdfast_replica::store::Result;
use holdfast_replica::store::rows::State;

use super::replay::{EventType, Replay};

/// What a client has asked of its watch.
#[derive(Clone, Copy, Default)]
pub struct WatchOptions {
    pub initial_events: bool,
    /// The initial events end with a bookmark that says so.
    pub marks_end: bool,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
}

/// What a watch's client is told.
pub enum Event<'a> {
    Added(Record<'a>),
    Modified(Record<'a>),
    Deleted(Record<'a>),
    Bookmark(Version),
    /// The bookmark after the initial events.
    InitialEnd(Version),
}

/// How a watch goes on after a step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Progress {
    /// Take another step at once.
    More,
    /// Take the next step with the next catalog.
    UpToDate,
    /// The client is to ask again, and so learn why.
    Over,
}

/// An open watch: its place in the log, and whose it is.
pub struct Watch {
    pub cursor: Cursor,
    pub options: WatchOptions,
    /// It is sent once the watch is up to date.
    pub(super) replay: Option<Replay>,
    caller: Caller,
    /// The watch ends with it, although its account may have others.
    token: Option<TokenHash>,
    /// The initial events, while they last.
    initial: Option<Scan>,
    _hold: Hold,
}

impl Watch {
    /// Opens a watch, and holds its scope for as long as it lasts. `cursor` is what `read` was served.
    pub fn new(read: &Read, cursor: Cursor, options: WatchOptions, catalog: &Catalog) -> Result<Self> {
        Ok(Self {
            initial: options.initial_events.then(|| cursor.scan(None, None)).transpose()?,
            _hold: catalog.holds.add(read.caller.clone(), cursor.scope.clone()),
            caller: read.caller.clone(),
            token: read.credential.token().map(auth::hash_of),
            replay: None,
            cursor,
            options,
        })
    }

    /// Whether the next step may wait for the disk.
    pub fn needs_store(&self, catalog: &Catalog) -> bool {
        let subscription = catalog.subscriptions.get(&self.cursor.subscription.id);
        self.initial.is_some() || self.replay.is_some() || subscription.is_some_and(|it| self.cursor.is_behind(it))
    }

    fn is_allowed(&self, catalog: &Catalog) -> bool {
        let has_token = self.token.is_none_or(|token| catalog.tokens.contains_key(&token));
        catalog.allows(&self.caller, Verb::Watch, &self.cursor.scope) && has_token
    }

    /// Gives the next few events to `emit`. After an error the client must list again.
    pub fn step(&mut self, catalog: &Catalog, mut emit: impl FnMut(Event<'_>) -> Result<()>) -> Result<Progress> {
        let Some(subscription) = catalog.subscriptions.get(&self.cursor.subscription.id) else {
            return Ok(Progress::Over);
        };
        // The grant goes with its resource, but the deletions are still due.
        let is_closed = subscription.head.state() == State::Closed;
        let is_hidden = !subscription.is_view() && catalog.view_of(&self.cursor.scope).is_some();
        if !(self.is_allowed(catalog) || is_closed)
            || is_hidden
            || subscription.is_superseded(catalog, &self.cursor.scope)
        {
            return Ok(Progress::Over);
        }
        subscription.read.set();
        if let Some(scan) = &mut self.initial {
            self.cursor.list(scan, |record| emit(Event::Added(record)))?;
            if self.initial.take_if(|scan| scan.done).is_some() && self.options.marks_end {
                emit(Event::InitialEnd(self.cursor.version))?;
            }
            return Ok(Progress::More);
        }
        let has_more = self.cursor.watch(subscription, |notice| match notice {
            Notice::Added(record) => emit(Event::Added(record)),
            Notice::Modified(record) => emit(Event::Modified(record)),
            Notice::Deleted(record) => emit(Event::Deleted(record)),
            Notice::Bookmark(version) if self.options.bookmarks => emit(Event::Bookmark(version)),
            Notice::Bookmark(_) => Ok(()),
        })?;
        if let Some(replay) = self.replay.take_if(|_| !has_more) {
            if replay.event == EventType::Expired && replay.object == *self.cursor.scope {
                return Ok(Progress::Over);
            }
            self.send_again(replay, emit)?;
        }
        Ok(match (has_more, is_closed) {
            (true, _) => Progress::More,
            (false, true) => Progress::Over,
            (false, false) => Progress::UpToDate,
        })
    }

    /// A client resumes from the last version that it got, so a bookmark follows the object's older one.
    fn send_again(&self, replay: Replay, mut emit: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        let Some(record) = self.cursor.find_within(replay.object)? else { return Ok(()) };
        let record = Record::split(&record)?;
        if !self.options.bookmarks || json::scalar(record.json, "metadata.uid") != Some(replay.uid) {
            return Ok(());
        }
        emit(match replay.event {
            EventType::Added => Event::Added(record),
            EventType::Modified => Event::Modified(record),
            EventType::Deleted => Event::Deleted(record),
            EventType::Expired => return Ok(()),
        })?;
        emit(Event::Bookmark(self.cursor.version))
    }
}
