//! Finds out what an image's name means. All edges that ask at one moment with the same credentials share the requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use holdfast_proto::images::documents::{self, Image, Reading};
use holdfast_proto::images::{Digest, ImageName, Version};
use holdfast_proto::wire::PullFailure;
use holdfast_proto::wire::pulls::Cause;
use parking_lot::Mutex;

use super::registry::{Account, Repository};
use crate::coalescer::{Coalescer, Need};

const MAX_QUESTIONS: usize = 1024;
const UNASKED_AFTER: Duration = Duration::from_secs(600);
const MAX_CACHED_BYTES: usize = 32 << 20;

/// An image, and its documents as the registry has them.
pub struct Resolved {
    pub image: Image,
    pub documents: Vec<Bytes>,
}

type Outcome = Result<Arc<Resolved>, PullFailure>;
/// The last is the architecture.
type Question = (ImageName, Account, String);

/// Those who ask one question, and when one last did.
type Asked = (Arc<Coalescer<Outcome>>, Instant);

/// Documents by their repository and digest. One repository never serves another's.
#[derive(Default)]
struct Documents {
    cached: HashMap<(String, Digest), Bytes>,
    bytes: usize,
}

/// The resolver of all edges at this replica.
#[derive(Default)]
pub struct Resolver {
    questions: Mutex<HashMap<Question, Asked>>,
    documents: Arc<Mutex<Documents>>,
}

impl Resolver {
    /// Gives what the repository's name has meant since `need`, for these credentials.
    pub async fn resolve(&self, repository: &Repository, architecture: &str, need: Need) -> Outcome {
        let coalescer = self.coalescer((repository.name.clone(), repository.account(), architecture.into()));
        coalescer.ask(need, || fetch(repository.clone(), architecture.into(), self.documents.clone())).await
    }

    fn coalescer(&self, question: Question) -> Arc<Coalescer<Outcome>> {
        let mut questions = self.questions.lock();
        questions.retain(|_, (_, asked)| asked.elapsed() < UNASKED_AFTER);
        if questions.len() >= MAX_QUESTIONS {
            questions.retain(|_, (coalescer, _)| Arc::strong_count(coalescer) > 1);
        }
        let (coalescer, asked) = questions.entry(question).or_insert_with(|| (Arc::default(), Instant::now()));
        *asked = Instant::now();
        coalescer.clone()
    }
}

async fn fetch(mut repository: Repository, architecture: String, cache: Arc<Mutex<Documents>>) -> Outcome {
    let named = repository.digest().await?;
    let root = match (repository.name.version.clone(), named) {
        (Version::Digest(digest), _) | (_, Some(digest)) => {
            document(&mut repository, "manifests", digest, &cache).await?
        }
        (Version::Tag(tag), None) => repository.document(&format!("manifests/{tag}")).await?,
    };
    let mut documents = vec![root];
    loop {
        let reading = documents::read(&documents, &architecture);
        let unsupported =
            |why| PullFailure::new(Cause::Unsupported, format!("the hub cannot carry {}: {why}", repository.name));
        let (kind, digest) = match reading.map_err(unsupported)? {
            Reading::NeedsManifest(digest) => ("manifests", digest),
            Reading::NeedsConfig(digest) => ("blobs", digest),
            Reading::Complete(image) => return Ok(Arc::new(Resolved { image, documents })),
        };
        documents.push(document(&mut repository, kind, digest, &cache).await?);
    }
}

async fn document(
    repository: &mut Repository,
    kind: &str,
    digest: Digest,
    cache: &Mutex<Documents>,
) -> Result<Bytes, PullFailure> {
    let key = (repository.name.repository(), digest);
    if let Some(cached) = cache.lock().cached.get(&key) {
        return Ok(cached.clone());
    }
    let bytes = repository.document(&format!("{kind}/{digest}")).await?;
    if Digest::of(&bytes) != digest {
        return Err(PullFailure::unavailable(format!("what {} has for {digest} does not match that", key.0)));
    }
    let mut cache = cache.lock();
    if cache.bytes > MAX_CACHED_BYTES {
        *cache = Documents::default();
    }
    cache.bytes += bytes.len();
    cache.cached.insert(key, bytes.clone());
    Ok(bytes)
}
