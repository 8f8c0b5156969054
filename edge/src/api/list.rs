//! Writes a list, a piece at a time.

use std::io;
use std::sync::Arc;

use super::options::{self, ReadRequest};
use super::render::{PageEnd, Renderer};
use super::respond::{self, Response};
use crate::features::events::Shown;
use crate::replica::Replica;
use crate::replica::reading::cursor::{Cursor, Scan};
use crate::serve::unread::Pieces;
use crate::store;

pub struct List {
    cursor: Cursor,
    scan: Scan,
    renderer: Renderer,
    waiting: Arc<Shown>,
}

impl List {
    /// The Events that are `waiting` come first, whatever the limit.
    pub fn new(
        cursor: Cursor,
        mut renderer: Renderer,
        request: &ReadRequest,
        waiting: Arc<Shown>,
    ) -> store::Result<Self> {
        renderer.begin_list(request.limit.is_none().then_some(cursor.version));
        if request.start.is_none() {
            waiting.records().try_for_each(|record| renderer.item(record))?;
        }
        let mut scan = cursor.scan(request.start.clone(), request.limit)?;
        scan.left = scan.left.or(request.left);
        Ok(Self { scan, cursor, renderer, waiting })
    }

    fn next(&mut self) -> store::Result<Vec<u8>> {
        let Self { cursor, scan, renderer, waiting } = self;
        cursor.list(scan, |record| if waiting.replaces(record) { Ok(()) } else { Ok(renderer.item(record)?) })?;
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

    /// The first piece is read at once, so that trouble in a short list is a clean error.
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
