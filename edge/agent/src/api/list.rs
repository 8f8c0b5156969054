//! Writes a list, a piece at a time.

use std::io;
use std::sync::Arc;

use holdfast_proto::api::object::Record;
use holdfast_replica::reading::cursor::{Cursor, Scan};
use holdfast_replica::{Replica, store};

use super::options::{self, ReadRequest};
use super::render::{PageEnd, Renderer};
use super::respond::{self, Response};
use crate::serve::unread::Pieces;

/// Objects that only this device has, and that a read shows with the replica's.
pub trait Overlay: Send + Sync {
    /// Gives them in the order in which they are shown.
    fn records(&self) -> Box<dyn Iterator<Item = Record<'_>> + '_>;

    /// Whether a stored object is an older copy of one of them.
    fn replaces(&self, stored: Record<'_>) -> bool;
}

/// A list that is being written.
pub struct List {
    cursor: Cursor,
    scan: Scan,
    renderer: Renderer,
    overlay: Option<Arc<dyn Overlay>>,
}

impl List {
    /// Begins a list, or a further page of one. The objects of `overlay` come first, whatever the limit.
    pub fn new(
        cursor: Cursor,
        mut renderer: Renderer,
        request: &ReadRequest,
        overlay: Option<Arc<dyn Overlay>>,
    ) -> store::Result<Self> {
        renderer.begin_list(request.limit.is_none().then_some(cursor.version));
        if let Some(overlay) = overlay.as_ref().filter(|_| request.start.is_none()) {
            overlay.records().try_for_each(|record| renderer.item(record))?;
        }
        let mut scan = cursor.scan(request.start.clone(), request.limit)?;
        scan.left = scan.left.or(request.left);
        Ok(Self { scan, cursor, renderer, overlay })
    }

    fn next(&mut self) -> store::Result<Vec<u8>> {
        let Self { cursor, scan, renderer, overlay } = self;
        let is_replaced = |record: Record<'_>| overlay.as_ref().is_some_and(|overlay| overlay.replaces(record));
        cursor.list(scan, |record| if is_replaced(record) { Ok(()) } else { Ok(renderer.item(record)?) })?;
        if scan.done {
            let mut page_end = None;
            if cursor.has_more(scan)? {
                // With selectors, the apiserver does not count.
                let remaining = (!cursor.scope.has_selectors()).then(|| cursor.remaining(scan)).transpose()?;
                let token = options::continue_token(&cursor.scope, cursor.version, &scan.range.start, remaining);
                page_end = Some(PageEnd { token, remaining });
            }
            renderer.end_list(cursor.version, page_end);
        }
        Ok(std::mem::take(&mut renderer.out))
    }

    /// Makes the response, which is streamed if the list has several pieces. The first piece is read at once, so that
    /// trouble in a short list is a clean error.
    pub fn respond(mut self, replica: Replica, mut pieces: Pieces) -> store::Result<Response> {
        let first = self.next()?;
        if self.scan.done {
            return Ok(respond::json(first));
        }
        let first = match pieces.admit(first) {
            Ok(first) => first,
            Err(full) => return Ok(respond::reply(full)),
        };
        Ok(respond::json_stream(async_stream::try_stream! {
            yield first;
            while !self.scan.done {
                pieces.wait_for_room().await;
                let piece;
                (piece, self) = replica.read(move || (self.next(), self)).await;
                let piece = piece.inspect_err(|error| replica.report(self.cursor.subscription.id, error));
                yield pieces.count(piece.map_err(io::Error::other)?);
            }
        }))
    }
}
