//! Hands each update to the subscribers that it concerns, found by index.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_proto::api::fields;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest;
use tokio::sync::Notify;

use super::notification::{Notification, Update};
use crate::sites::rules::Name;

/// A subscriber that is further behind than either is resynced.
const MAX_NOTIFICATIONS: usize = 4096;
const MAX_BYTES: usize = 32 << 20;
/// For all mailboxes of one edge. The one that would pass it is resynced.
const MAX_BACKLOG: usize = 64 << 20;

/// The bytes that wait for one edge.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

/// The notifications that wait for one subscriber.
pub struct Mailbox {
    scope: Arc<Scope>,
    /// The node whose site's slices it gets. `None` if it gets the cluster's objects.
    node: Option<Name>,
    notifications: VecDeque<Notification>,
    bytes: usize,
    /// Of the notifications that were taken last, which may still wait for the link.
    taken_bytes: usize,
    /// Counts both.
    backlog: Backlog,
    /// Letters were lost, or nobody wants them yet.
    broken: bool,
    /// Its notifications serve to take the cache back to where a sync began. None has been taken yet.
    is_syncing: bool,
    /// For that the first notification of each key is enough. These are the keys, once it has had to drop the others.
    condensed: Option<HashSet<String>>,
    wake: Arc<Notify>,
}

impl Mailbox {
    /// Whether notifications are missing, so that the subscriber must resync.
    pub fn is_broken(&self) -> bool {
        self.broken || self.condensed.is_some()
    }

    /// Whether no notification waits.
    pub fn is_empty(&self) -> bool {
        self.notifications.is_empty()
    }

    /// Collects notifications from now on.
    pub fn open(&mut self) {
        self.close();
        (self.broken, self.is_syncing) = (false, true);
    }

    /// Drops all notifications, and collects none until it is opened again.
    pub fn close(&mut self) {
        self.backlog.0.fetch_sub(self.bytes, Ordering::Relaxed);
        (self.notifications, self.bytes, self.broken, self.condensed) = (VecDeque::new(), 0, true, None);
    }

    /// Gives the notifications that undo all that has happened since it was opened, if it still has those.
    pub fn peek(&self) -> Option<Vec<Notification>> {
        (!self.broken).then(|| self.notifications.iter().cloned().collect())
    }

    /// Takes the notifications of at least one version, if there are any, and of more up to `budget` bytes.
    pub fn take(&mut self, budget: usize) -> Vec<Notification> {
        self.is_syncing = false;
        let (mut taken, mut size) = (Vec::<Notification>::new(), 0);
        while let Some(notification) = self
            .notifications
            .pop_front_if(|next| size < budget || taken.last().map(Notification::version) == Some(next.version()))
        {
            size += notification.size();
            taken.push(notification);
        }
        self.bytes -= size;
        self.backlog.0.fetch_sub(std::mem::replace(&mut self.taken_bytes, size), Ordering::Relaxed);
        if self.notifications.is_empty() {
            self.notifications.shrink_to(4);
        }
        taken
    }

    /// Calls `act` and wakes the owner, if it is open and the update concerns it.
    fn offer(&mut self, update: &Arc<Update>, act: impl Fn(&mut Self, Notification)) {
        if !self.broken
            && let Some(notification) = Notification::new(update, &self.scope)
        {
            act(self, notification);
            self.wake.notify_one();
        }
    }

    fn push(&mut self, notification: Notification) {
        self.keep(notification);
        // A sync of a busy scope on a slow link must get to its end all the same.
        if self.is_full() && self.is_syncing && self.condensed.is_none() {
            let notifications = std::mem::take(&mut self.notifications);
            self.backlog.0.fetch_sub(std::mem::take(&mut self.bytes), Ordering::Relaxed);
            self.condensed = Some(HashSet::new());
            notifications.into_iter().for_each(|notification| self.keep(notification));
        }
        if self.is_full() {
            self.close();
        }
    }

    fn keep(&mut self, notification: Notification) {
        if self.condensed.as_mut().is_none_or(|keys| keys.insert(notification.before().0.into())) {
            self.bytes += notification.size();
            self.backlog.0.fetch_add(notification.size(), Ordering::Relaxed);
            self.notifications.push_back(notification);
        }
    }

    fn is_full(&self) -> bool {
        let has_too_many = self.notifications.len() > MAX_NOTIFICATIONS && self.condensed.is_none();
        has_too_many || self.bytes > MAX_BYTES || self.backlog.0.load(Ordering::Relaxed) > MAX_BACKLOG
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.backlog.0.fetch_sub(self.bytes + self.taken_bytes, Ordering::Relaxed);
    }
}

/// The key of a mailbox among those of one cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MailboxId(u64);

/// The hash of a field or label and its value. A collision only costs a needless match.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum IndexKey {
    Value(u64),
    Unindexed,
}

impl IndexKey {
    fn of((name, value): (&str, &str)) -> Self {
        Self::Value(digest::hash(name.as_bytes()).rotate_left(1) ^ digest::hash(value.as_bytes()))
    }

    /// One value that every object in the scope has: the one that is likely to be the rarest.
    fn for_scope(scope: &Scope) -> Self {
        let opaque: Vec<_> = scope.opaque().map(|term| term.field.as_str()).collect();
        let field = |name| scope.fields.required(name).filter(|_| !opaque.contains(&name)).map(|value| (name, value));
        let value = field(fields::NAME)
            .or_else(|| field("spec.nodeName"))
            .or_else(|| scope.labels.equalities().next())
            .or_else(|| Some((fields::NAMESPACE, scope.namespace.as_deref()?)))
            .or_else(|| scope.fields.equalities().find(|(name, _)| !opaque.contains(name)));
        value.map_or(Self::Unindexed, Self::of)
    }
}

/// The mailboxes of one cache, indexed by a value that their scopes require.
#[derive(Default)]
pub struct Mailboxes {
    last_id: u64,
    by_id: HashMap<MailboxId, Mailbox>,
    index: HashMap<IndexKey, BTreeSet<MailboxId>>,
    /// Those that get the slices of a site are in here instead.
    by_node: HashMap<Name, BTreeSet<MailboxId>>,
    /// Those that wait for the cache to move on, whatever with.
    waiting: HashSet<MailboxId>,
}

fn unindex<K: Hash + Eq>(index: &mut HashMap<K, BTreeSet<MailboxId>>, key: &K, id: MailboxId) {
    if index.get_mut(key).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
        index.remove(key);
    }
}

impl Mailboxes {
    /// Adds a closed mailbox for the scope. `wake` is notified when its owner should look at it.
    pub fn add(&mut self, scope: Arc<Scope>, node: Option<Name>, wake: Arc<Notify>, backlog: Backlog) -> MailboxId {
        self.last_id += 1;
        let id = MailboxId(self.last_id);
        match &node {
            Some(node) => self.by_node.entry(node.clone()).or_default().insert(id),
            None => self.index.entry(IndexKey::for_scope(&scope)).or_default().insert(id),
        };
        let mailbox = Mailbox {
            scope,
            node,
            notifications: VecDeque::new(),
            bytes: 0,
            taken_bytes: 0,
            backlog,
            broken: true,
            is_syncing: false,
            condensed: None,
            wake,
        };
        self.by_id.insert(id, mailbox);
        id
    }

    /// Removes a mailbox with all that waits in it.
    pub fn remove(&mut self, id: MailboxId) {
        self.waiting.remove(&id);
        let Some(mailbox) = self.by_id.remove(&id) else { return };
        match &mailbox.node {
            Some(node) => unindex(&mut self.by_node, node, id),
            None => unindex(&mut self.index, &IndexKey::for_scope(&mailbox.scope), id),
        }
    }

    /// Gives the mailbox, unless it has been removed.
    pub fn get(&mut self, id: MailboxId) -> Option<&mut Mailbox> {
        self.by_id.get_mut(&id)
    }

    /// Sets whether a mailbox's owner waits for the cache to move on. If it waits, the owner is woken once, at the next
    /// event of any kind.
    pub fn set_waiting(&mut self, id: MailboxId, waits: bool) {
        _ = if waits { self.waiting.insert(id) } else { self.waiting.remove(&id) };
    }

    /// Wakes the owners that wait for the cache to move on, and forgets that they do.
    pub fn wake_waiting(&mut self) {
        for mailbox in std::mem::take(&mut self.waiting).iter().filter_map(|id| self.by_id.get(id)) {
            mailbox.wake.notify_one();
        }
    }

    /// Puts the update into each open mailbox that it concerns, and wakes their owners.
    pub fn deliver(&mut self, update: &Arc<Update>) {
        self.for_concerned(update, Mailbox::push);
    }

    /// Closes the mailboxes that an update concerns, when it can reach their subscribers only by a resync.
    pub fn break_concerned(&mut self, update: &Arc<Update>) {
        self.for_concerned(update, |mailbox, _| mailbox.close());
    }

    /// Gives the nodes that get the slices of their sites.
    pub fn nodes(&self) -> Vec<Name> {
        self.by_node.keys().cloned().collect()
    }

    /// Gives a node the updates of one version. Unless they fit its log, the mailboxes that they concern are closed.
    pub fn deliver_to(&mut self, node: &str, updates: &[Arc<Update>], fits_a_log: bool) {
        for id in self.by_node.get(node).into_iter().flatten() {
            let Some(mailbox) = self.by_id.get_mut(id) else { continue };
            for update in updates {
                mailbox.offer(update, |mailbox, it| if fits_a_log { mailbox.push(it) } else { mailbox.close() });
            }
        }
    }

    /// Closes the mailboxes of the nodes that pass the test, and wakes their owners.
    pub fn break_nodes(&mut self, test: impl Fn(&str) -> bool) {
        for id in self.by_node.iter().filter(|(node, _)| test(node)).flat_map(|(_, ids)| ids) {
            if let Some(mailbox) = self.by_id.get_mut(id) {
                mailbox.close();
                mailbox.wake.notify_one();
            }
        }
    }

    fn for_concerned(&mut self, update: &Arc<Update>, act: impl Fn(&mut Mailbox, Notification)) {
        let values = update.objects().flat_map(|object| {
            let labels = object.header.metadata.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            object.header.fields().chain(labels).map(IndexKey::of).chain([IndexKey::Unindexed])
        });
        for key in values.collect::<HashSet<_>>() {
            for id in self.index.get(&key).into_iter().flatten() {
                if let Some(mailbox) = self.by_id.get_mut(id) {
                    mailbox.offer(update, &act);
                }
            }
        }
    }

    /// Closes all mailboxes, and wakes their owners.
    pub fn break_all(&mut self) {
        self.by_id.values_mut().for_each(Mailbox::close);
        self.wake_all();
    }

    /// Wakes the owners of all mailboxes.
    pub fn wake_all(&self) {
        self.by_id.values().for_each(|mailbox| mailbox.wake.notify_one());
    }

    /// Whether any owner waits for the cache to move on.
    pub fn any_waits(&self) -> bool {
        !self.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::object::Object;
    use holdfast_proto::api::scope::Resource;
    use holdfast_proto::wire::change::What;

    use super::*;

    #[test]
    fn a_shared_update_is_encoded_once_and_reaches_only_whom_it_concerns() {
        let all = Scope::all(Resource::new("", "v1", "configmaps"), Some("shop"));
        let object = |version| {
            let record = format!(
                "{{}}\n{{\"metadata\":{{\"namespace\":\"shop\",\"name\":\"a\",\"resourceVersion\":\"{version}\"}}}}"
            );
            Some(Arc::new(Object::parse(&all.resource, 0, record.into()).unwrap()))
        };
        let mut mailboxes = Mailboxes::default();
        let ids = [all.clone(), all.clone().named("a"), all.clone().named("b")].map(|scope| {
            let id = mailboxes.add(scope.into(), None, Arc::default(), Backlog::default());
            mailboxes.get(id).unwrap().open();
            id
        });
        mailboxes.deliver(&Update::new(2, object(1), object(2)).into());
        let [wide, named, other] = ids.map(|id| mailboxes.get(id).unwrap().take(1).pop()?.encode().what);
        let (Some(What::Delta(wide)), Some(What::Delta(named)), None) = (wide, named, other) else { panic!() };
        assert_eq!(wide.as_ptr(), named.as_ptr());
        assert_eq!(mailboxes.index.len(), 3);
    }

    #[test]
    fn the_mailboxes_of_one_edge_share_a_limit() {
        let all = Scope::all(Resource::new("", "v1", "configmaps"), None);
        let (mut mailboxes, stalled) = (Mailboxes::default(), Backlog::default());
        let mut open = |name: usize, backlog: Backlog| {
            let id = mailboxes.add(all.clone().named(&name.to_string()).into(), None, Arc::default(), backlog);
            mailboxes.get(id).unwrap().open();
            id
        };
        let ids: Vec<_> = (0..100).map(|name| open(name, stalled.clone())).collect();
        let other = open(99, Backlog::default());
        for name in 0..100 {
            let json = format!(r#"{{"metadata":{{"name":"{name}","resourceVersion":"1"}}}}"#);
            let object = Object::parse(&all.resource, 0, format!("{}\n{json}", " ".repeat(1 << 20)).into()).unwrap();
            mailboxes.deliver(&Update::new(1, None, Some(object.into())).into());
        }
        assert_eq!(ids.iter().filter(|&&id| !mailboxes.get(id).unwrap().is_empty()).count(), 63);
        assert!(!mailboxes.get(other).unwrap().is_broken());
        mailboxes.get(ids[0]).unwrap().take(1);
        ids.into_iter().for_each(|id| mailboxes.remove(id));
        assert_eq!(stalled.0.load(Ordering::Relaxed), 0);
    }
}
