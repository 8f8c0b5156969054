//! Bounds the bytes of answers that are in memory until their clients have read them.

use std::sync::Arc;

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Reply;
use holdfast_replica::auth::Caller;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const ROOM: usize = 32 << 20;
/// An answer or a piece up to this size is always given. A socket's buffer takes it at once.
const FREE: usize = 64 << 10;
/// What is set aside for a piece whose size is not known yet. It ends with one object, which etcd limits to 1.5 MiB.
const PIECE: usize = 2 << 20;
/// How many pieces may have room set aside, so that readers who only wait for the disk do not take all of it.
const TURNS: usize = 2;

/// The room that all unread answers share.
#[derive(Clone)]
pub struct Unread {
    /// One permit for each byte.
    room: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

impl Default for Unread {
    fn default() -> Self {
        Self { room: Semaphore::new(ROOM).into(), turns: Semaphore::new(TURNS).into() }
    }
}

impl Unread {
    /// Takes the room for an answer of this size, if it needs any. The error is a 429.
    pub fn take(&self, size: usize) -> Result<Option<OwnedSemaphorePermit>, Reply> {
        let take = || self.room.clone().try_acquire_many_owned(size.min(ROOM) as u32);
        (size > FREE).then(take).transpose().map_err(|_| {
            let full = Status::too_many(format!("this edge holds {ROOM} bytes of unread answers, its limit"));
            Reply { retry_after: 1, ..full.into() }
        })
    }

    /// Makes the counter for one list or watch. No other client may keep the kubelet from its answers, so those are not
    /// counted.
    pub fn pieces_for(&self, caller: &Caller) -> Pieces {
        Pieces { unread: (*caller != Caller::Kubelet).then(|| self.clone()), reserved: None }
    }
}

/// Counts the pieces of one list or watch.
pub struct Pieces {
    unread: Option<Unread>,
    reserved: Option<Reserved>,
}

struct Reserved {
    room: OwnedSemaphorePermit,
    _turn: OwnedSemaphorePermit,
}

/// Whether a piece is so large that it needs room.
pub fn is_large(piece: &[u8]) -> bool {
    piece.len() > FREE
}

impl Pieces {
    /// Takes room for a piece that is read before the answer has begun, so that it can still be refused.
    pub fn admit(&self, piece: Vec<u8>) -> Result<Bytes, Reply> {
        let room = self.unread.as_ref().map(|unread| unread.take(piece.len())).transpose()?;
        Ok(holding(piece, room))
    }

    /// Sets room aside for the next piece. Others wait for its turn, so [`Pieces::count`] must follow soon.
    pub async fn wait_for_room(&mut self) {
        let Some(Unread { room, turns }) = self.unread.clone() else { return };
        if let Ok(turn) = turns.acquire_owned().await
            && let Ok(room) = room.acquire_many_owned(PIECE as u32).await
        {
            self.reserved = Some(Reserved { room, _turn: turn });
        }
    }

    /// Counts a piece, which keeps its room until it is dropped. What was not set aside for it is taken if it is there.
    pub fn count(&mut self, piece: Vec<u8>) -> Bytes {
        let mut reserved = self.reserved.take().map(|reserved| reserved.room);
        let Some(unread) = self.unread.as_ref().filter(|_| is_large(&piece)) else { return piece.into() };
        let set_aside = reserved.as_mut().and_then(|room| room.split(piece.len().min(PIECE)));
        let missing = piece.len() - set_aside.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        holding(piece, (set_aside, unread.take(missing).ok()))
    }
}

/// Gives the same bytes, which keep `guard` until the last copy of them is dropped.
pub fn holding(bytes: impl Into<Bytes>, guard: impl Send + 'static) -> Bytes {
    struct Guarded<G> {
        bytes: Bytes,
        _guard: G,
    }
    impl<G> AsRef<[u8]> for Guarded<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Guarded { bytes: bytes.into(), _guard: guard })
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const SIZE: usize = 1 << 20;

    /// `None` if it would have to wait.
    fn next_piece(unread: &Unread, caller: &Caller) -> Option<Bytes> {
        let mut pieces = unread.pieces_for(caller);
        pieces.wait_for_room().now_or_never()?;
        Some(pieces.count(vec![0; SIZE]))
    }

    #[test]
    fn pieces_wait_until_others_have_been_read_but_the_kubelets_do_not() {
        let unread = Unread::default();
        let mut stalled: Vec<_> = (0..300).map_while(|_| next_piece(&unread, &Caller::Edge)).collect();
        assert_eq!(stalled.len(), (ROOM - PIECE) / SIZE + 1);
        assert!(next_piece(&unread, &Caller::Kubelet).is_some());
        let first = |caller, size| unread.pieces_for(&caller).admit(vec![0; size]).map(drop);
        assert_eq!(first(Caller::Edge, PIECE).map_err(|it| (it.code, it.retry_after)), Err((429, 1)));
        assert!(first(Caller::Edge, FREE).is_ok() && first(Caller::Kubelet, PIECE).is_ok());

        stalled.pop();
        assert!(next_piece(&unread, &Caller::Edge).is_some());
        drop(stalled);
        assert_eq!(unread.room.available_permits(), ROOM);
    }

    #[test]
    fn readers_who_wait_for_the_disk_leave_room_for_others() {
        let unread = Unread::default();
        let mut readers: Vec<_> = (0..300).map(|_| unread.pieces_for(&Caller::Edge)).collect();
        readers.iter_mut().for_each(|pieces| _ = pieces.wait_for_room().now_or_never());
        assert!(unread.take(ROOM / 2).is_ok());
    }
}
