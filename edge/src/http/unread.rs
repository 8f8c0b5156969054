//! Bounds the answers that are in memory as a whole, until their clients have read them.

use std::sync::Arc;

use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Reply;
use hyper::body::Body;
use tokio::sync::Semaphore;

use super::respond::{self, Response};

const ROOM: usize = 32 << 20;
/// An answer up to this size is always given. A socket's buffer takes it at once.
const FREE_ANSWER: usize = 64 << 10;

/// One permit for each byte.
pub struct Unread(Arc<Semaphore>);

impl Default for Unread {
    fn default() -> Self {
        Self(Semaphore::new(ROOM).into())
    }
}

impl Unread {
    /// Gives the answer to a read, or a 429 in its place if there is no room for it.
    pub fn admit(&self, response: Response) -> Response {
        let size = response.body().size_hint().lower().min(ROOM as u64) as usize;
        if size <= FREE_ANSWER {
            return response;
        }
        match self.0.clone().try_acquire_many_owned(size as u32) {
            Ok(room) => respond::holding(response, Arc::new(room)),
            Err(_) => {
                let full = Status::too_many(format!("this edge holds {ROOM} bytes of unread answers, its limit"));
                respond::reply(Reply { retry_after: 1, ..full.into() })
            }
        }
    }
}
