//! What the informers of single Secrets would each ask alike. A fleet starts thousands of them at once.

use std::time::{Duration, Instant};

use holdfast_proto::api::scope::Resource;
use holdfast_proto::wire::{Failure, Kinds};
use parking_lot::Mutex;

use super::definition::Definition;
use crate::apiserver::ApiServer;
use crate::coalescer::{Coalescer, Need, Urgency};

/// Old kinds do no harm: each list checks their columns, and each watch their definition.
const KINDS_LAST: Duration = Duration::from_secs(10);

/// Shared by informers of one built-in resource.
#[derive(Default)]
pub struct Siblings {
    kinds: Mutex<Option<(Instant, Kinds, Definition)>>,
    definition: Coalescer<Result<Definition, Failure>>,
}

impl Siblings {
    /// Gives the kinds that one of them has lately read.
    pub fn kinds(&self) -> Option<(Kinds, Definition)> {
        let (at, kinds, definition) = self.kinds.lock().clone()?;
        (at.elapsed() < KINDS_LAST).then_some((kinds, definition))
    }

    /// Keeps kinds that have just been read.
    pub fn keep(&self, kinds: &Kinds, definition: Definition) {
        *self.kinds.lock() = Some((Instant::now(), kinds.clone(), definition));
    }

    /// Reads the definition as it is from now on, once for all that ask together.
    pub async fn definition(&self, api: &ApiServer, resource: &Resource) -> Result<Definition, Failure> {
        let read = || {
            let (api, resource) = (api.clone(), resource.clone());
            async move { Definition::read(&api, &resource, false).await }
        };
        self.definition.ask(Need::now(Urgency::ReadWaits), read).await
    }
}
