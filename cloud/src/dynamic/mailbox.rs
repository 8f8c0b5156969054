//! Hands each update to the subscribers that it concerns, found by index.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use holdfast_proto::object::Object;
use holdfast_proto::scope::Scope;
use holdfast_proto::wire::Change;
use holdfast_proto::wire::change::What;
use holdfast_proto::{Version, delta, digest, fields};
use tokio::sync::Notify;

/// A subscriber that is further behind than either is resynced.
const MAX_LETTERS: usize = 4096;
const MAX_BYTES: usize = 32 << 20;

/// One event, shared by all who get it.
pub struct Update {
    version: Version,
    old: Option<Arc<Object>>,
    new: Option<Arc<Object>>,
    whole: OnceLock<Bytes>,
    delta: OnceLock<Bytes>,
}

impl Update {
    pub fn new(version: Version, old: Option<Arc<Object>>, new: Option<Arc<Object>>) -> Self {
        Self { version, old, new, whole: OnceLock::new(), delta: OnceLock::new() }
    }

    fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.old.iter().chain(&self.new)
    }
}

/// An update as one scope sees it.
pub struct Letter {
    update: Arc<Update>,
    was_in: bool,
    is_in: bool,
}

impl Letter {
    pub fn version(&self) -> Version {
        self.update.version
    }

    pub fn size(&self) -> usize {
        self.update.objects().map(|object| object.record.len()).sum()
    }

    pub fn encode(&self) -> Change {
        let Update { version, old, new, whole, delta } = &*self.update;
        let base = old.as_ref().filter(|_| self.was_in);
        let what = match (base, new.as_ref().filter(|_| self.is_in)) {
            (_, None) => What::DeletedAt(*version),
            (None, Some(new)) => What::Delta(whole.get_or_init(|| delta::encode(&[], &new.record)).clone()),
            (Some(old), Some(new)) => What::Delta(delta.get_or_init(|| delta::encode(old.json(), &new.record)).clone()),
        };
        let (key, base) = base.map(|old| (old.key.clone(), old.hash)).unwrap_or_default();
        Change { key, base, what: Some(what) }
    }
}

pub struct Mailbox {
    scope: Arc<Scope>,
    letters: VecDeque<Letter>,
    bytes: usize,
    /// Letters were lost, or nobody wants them yet.
    broken: bool,
    wake: Arc<Notify>,
}

impl Mailbox {
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    /// Collects letters from now on.
    pub fn open(&mut self) {
        self.close();
        self.broken = false;
    }

    pub fn close(&mut self) {
        (self.letters, self.bytes, self.broken) = (VecDeque::new(), 0, true);
    }

    /// At least one letter, if there is one, and more up to `budget` bytes.
    pub fn take(&mut self, budget: usize) -> Vec<Letter> {
        let (mut taken, mut size) = (Vec::new(), 0);
        while size < budget
            && let Some(letter) = self.letters.pop_front()
        {
            size += letter.size();
            taken.push(letter);
        }
        self.bytes -= size;
        if self.letters.is_empty() {
            self.letters.shrink_to(4);
        }
        taken
    }

    fn offer(&mut self, update: &Arc<Update>) {
        let is_in = |object: &Option<Arc<Object>>| object.as_ref().is_some_and(|it| self.scope.matches(&it.header));
        let letter = Letter { was_in: is_in(&update.old), is_in: is_in(&update.new), update: update.clone() };
        if self.broken || !(letter.was_in || letter.is_in) {
            return;
        }
        self.bytes += letter.size();
        self.letters.push_back(letter);
        if self.letters.len() > MAX_LETTERS || self.bytes > MAX_BYTES {
            self.close();
        }
        self.wake.notify_one();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MailboxId(u64);

/// The hash of a field or label and its value. A collision only costs a needless match.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shelf {
    Value(u64),
    Unindexed,
}

impl Shelf {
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

#[derive(Default)]
pub struct Mailboxes {
    last_id: u64,
    by_id: HashMap<MailboxId, Mailbox>,
    shelves: HashMap<Shelf, BTreeSet<MailboxId>>,
    /// Those that wait for the cache to move on, whatever with.
    waiting: HashSet<MailboxId>,
}

impl Mailboxes {
    pub fn add(&mut self, scope: Arc<Scope>, wake: Arc<Notify>) -> MailboxId {
        self.last_id += 1;
        let id = MailboxId(self.last_id);
        self.shelves.entry(Shelf::for_scope(&scope)).or_default().insert(id);
        self.by_id.insert(id, Mailbox { scope, letters: VecDeque::new(), bytes: 0, broken: true, wake });
        id
    }

    pub fn remove(&mut self, id: MailboxId) {
        self.waiting.remove(&id);
        let Some(mailbox) = self.by_id.remove(&id) else { return };
        let shelf = Shelf::for_scope(&mailbox.scope);
        if self.shelves.get_mut(&shelf).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.shelves.remove(&shelf);
        }
    }

    pub fn get(&mut self, id: MailboxId) -> Option<&mut Mailbox> {
        self.by_id.get_mut(&id)
    }

    /// Wakes the owner once, at the next event of any kind.
    pub fn wait(&mut self, id: MailboxId) {
        self.waiting.insert(id);
    }

    pub fn deliver(&mut self, update: Update) {
        let update = Arc::new(update);
        let values = update.objects().flat_map(|object| {
            let labels = object.header.metadata.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            object.header.fields().chain(labels).map(Shelf::of).chain([Shelf::Unindexed])
        });
        for shelf in values.collect::<HashSet<_>>() {
            for id in self.shelves.get(&shelf).into_iter().flatten() {
                if let Some(mailbox) = self.by_id.get_mut(id) {
                    mailbox.offer(&update);
                }
            }
        }
        for mailbox in std::mem::take(&mut self.waiting).iter().filter_map(|id| self.by_id.get(id)) {
            mailbox.wake.notify_one();
        }
    }

    pub fn break_all(&mut self) {
        for mailbox in self.by_id.values_mut() {
            mailbox.close();
            mailbox.wake.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_proto::scope::Resource;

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
            let id = mailboxes.add(scope.into(), Arc::default());
            mailboxes.get(id).unwrap().open();
            id
        });
        mailboxes.deliver(Update::new(2, object(1), object(2)));
        let [wide, named, other] = ids.map(|id| mailboxes.get(id).unwrap().take(1).pop()?.encode().what);
        let (Some(What::Delta(wide)), Some(What::Delta(named)), None) = (wide, named, other) else { panic!() };
        assert_eq!(wide.as_ptr(), named.as_ptr());
        assert_eq!(mailboxes.shelves.len(), 3);
    }
}
