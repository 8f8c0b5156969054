//! Whether an informer is to follow a whole namespace, or only one name or one node's share of it.
//!
//! Narrow ones are started until together they cost what the wide one would. So the memory grows with what is followed,
//! and never comes to more than twice that of the better choice.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::fields::{self, FieldSelector, Term};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;

use super::source::Source;
use crate::coalescer::{Coalescer, Need, Urgency};

/// What an informer is taken to cost with no object in it: its connection here, and its watch at the apiserver.
const INFORMER_BYTES: usize = 256 << 10;
/// What an object takes in a cache beside its JSON.
const OBJECT_BYTES: usize = 700;
/// Below this a wide informer is not worth avoiding.
const LEAST_WIDE_BYTES: usize = 4 << 20;
/// In place of one wide informer. Each has a watch at the apiserver, which a fleet must not multiply.
const MAX_NARROW: usize = 256;
const SIZE_LASTS: Duration = Duration::from_secs(60);
const MAX_SIZES: usize = 1024;

/// Gives the scope of an informer for `scope` alone, if it has a term that few objects meet.
pub fn narrow(scope: &Scope, wide: &Scope) -> Option<Scope> {
    let term = |field| Some(Term::is(field, scope.fields.required(field)?));
    let term = term(fields::NAME).or_else(|| term("spec.nodeName")).filter(|_| !wide.has_selectors())?;
    Some(Scope { fields: FieldSelector([term].into()), ..wide.clone() })
}

/// Whether another narrow informer is a better choice than the wide one. `running` is how many narrow informers stand
/// in for the wide one already.
pub fn is_one_more_cheaper(running: usize, wide_bytes: usize) -> bool {
    wide_bytes >= LEAST_WIDE_BYTES && running < MAX_NARROW && (running + 1) * INFORMER_BYTES <= wide_bytes
}

type Size = Arc<Coalescer<Result<usize, Failure>>>;

/// Estimates of the memory that wide informers would take.
#[derive(Default)]
pub struct Sizes(Mutex<HashMap<Scope, Size>>);

impl Sizes {
    /// Estimates the memory of an informer for `source`. It is 0 if the apiserver does not say. An informer then finds
    /// out why.
    pub async fn bytes(&self, source: Arc<Source>) -> Result<usize, Failure> {
        let need = Need::within(SIZE_LASTS, Urgency::ReadWaits);
        let estimate = || {
            let source = source.clone();
            async move { source.size().await.map(|(count, each)| count.saturating_mul(each + OBJECT_BYTES)) }
        };
        let bytes = self.of(&source.scope).ask(need, estimate).await;
        bytes.or_else(|why| {
            self.0.lock().remove(&source.scope);
            if why.is_unavailable() { Err(why) } else { Ok(0) }
        })
    }

    fn of(&self, scope: &Scope) -> Size {
        let mut sizes = self.0.lock();
        if sizes.len() >= MAX_SIZES {
            sizes.clear();
        }
        sizes.entry(scope.clone()).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_informers_end_where_the_wide_one_is_cheaper_or_they_are_too_many() {
        let count = |wide_bytes| (0..).take_while(|&running| is_one_more_cheaper(running, wide_bytes)).count();
        assert_eq!([1 << 20, 10 << 20, 1 << 30].map(count), [0, 40, MAX_NARROW]);
    }
}
