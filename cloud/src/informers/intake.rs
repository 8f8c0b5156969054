//! Takes a watch's events into a cache, a whole version at a time.
//!
//! etcd deletes all keys of an expired lease in one version, and the watch does not say which event is the last of
//! those. So where objects can expire, deletions wait for a later version, or for a count of what is left.

use holdfast_proto::Version;
use holdfast_proto::api::scope::Resource;

use super::cache::{Cache, Event};

/// The events that are held back until their version is whole.
pub struct Intake {
    objects_expire: bool,
    /// All of one version.
    held: Vec<Event>,
    /// How many objects the cluster has at that version, once that is known.
    left: Option<usize>,
}

/// The error for an event of a version that the cache took to be whole. Only a new list sets that right.
#[derive(Debug)]
pub struct Late;

impl Intake {
    /// Sets up the intake for a resource. Of kube-apiserver's own resources only Events expire. Any other shows it by
    /// being [`Late`] once.
    pub fn new(resource: &Resource) -> Self {
        Self { objects_expire: resource.plural == "events", held: Vec::new(), left: None }
    }

    /// Applies an event to the cache, or holds it back while its version may have more.
    pub fn take(&mut self, cache: &mut Cache, event: Event) -> Result<(), Late> {
        if self.held.first().is_some_and(|first| first.version() < event.version()) {
            self.release(cache);
        }
        match event {
            Event::Bookmark(_) if !self.held.is_empty() => {}
            Event::Bookmark(_) => cache.apply(event),
            _ if event.version() <= cache.version() => {
                self.objects_expire = true;
                return Err(Late);
            }
            Event::Delete { .. } if self.objects_expire => {
                self.held.push(event);
                self.release_if_whole(cache);
            }
            _ => {
                self.held.push(event);
                self.release(cache);
            }
        }
        Ok(())
    }

    /// Gives the version whose events are held back.
    pub fn unfinished(&self) -> Option<Version> {
        self.held.first().map(Event::version)
    }

    /// Gives the version whose events are held back, if [`Intake::counted`] has not been told of it yet.
    pub fn uncounted(&self) -> Option<Version> {
        self.unfinished().filter(|_| self.left.is_none())
    }

    /// Notes how many objects the cluster has at the unfinished version, and applies its events if none is missing.
    pub fn counted(&mut self, cache: &mut Cache, left: usize) {
        self.left = Some(left);
        self.release_if_whole(cache);
    }

    /// Drops what is held back, for a new watch that starts at the cache's version.
    pub fn restart(&mut self) {
        (self.held, self.left) = (Vec::new(), None);
    }

    fn release_if_whole(&mut self, cache: &mut Cache) {
        if self.left.is_some_and(|left| left + self.held.len() == cache.count()) {
            self.release(cache);
        }
    }

    fn release(&mut self, cache: &mut Cache) {
        self.left = None;
        cache.apply_all(std::mem::take(&mut self.held));
    }
}
