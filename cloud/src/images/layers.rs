//! Downloads layers, and finds the form in which each crosses the link in the fewest bytes.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::OptionFuture;
use holdfast_common::metrics::Labelled;
use holdfast_common::tasks::blocking;
use holdfast_proto::images::{Digest, Hashing, layer};
use holdfast_proto::wire::PullFailure;
use holdfast_proto::wire::pulls::{Cause, Form};
use tokio::sync::Semaphore;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::cache::{Blob, Cache, Key, Outcome, Packing, Spool};
use super::diff::diff;
use super::registry::Repository;

const DOWNLOADS_AT_ONCE: usize = 8;
/// Packing takes a core and some 200 MB, and the edges' leases need the rest.
const PACKINGS_AT_ONCE: usize = 1;
/// zstd's best level takes a second for each megabyte or two, so it is only for a patch up to this size.
const MAX_THOROUGH: u64 = 32 << 20;
const THOROUGH_LEVEL: i32 = 19;
const QUICK_LEVEL: i32 = 9;
/// Another form costs the device a second pull, so it must save a part of this.
const MIN_SAVING: u64 = 50;
const BASE_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
const BUFFER: usize = 256 << 10;

/// The maker of payloads.
pub struct Layers {
    pub cache: Arc<Cache>,
    downloads: Semaphore,
    packings: Semaphore,
    /// Counts by form.
    made: Labelled,
}

impl Layers {
    /// Makes payloads in `cache`, and counts them in `made`.
    pub fn new(cache: Arc<Cache>, made: Labelled) -> Arc<Self> {
        Arc::new(Self {
            cache,
            downloads: Semaphore::new(DOWNLOADS_AT_ONCE),
            packings: Semaphore::new(PACKINGS_AT_ONCE),
            made,
        })
    }

    /// Gives a layer as the registry has it.
    pub async fn original(self: &Arc<Self>, repository: &Repository, layer: Digest) -> Outcome {
        let key = Key { repository: repository.name.repository(), layer, packing: Packing::Original };
        self.cache.get(key, &repository.quota.edge, self.clone().download(repository.clone(), layer)).await
    }

    /// Gives a layer in the fewest bytes, for an edge that has `base`.
    pub async fn smallest(self: &Arc<Self>, repository: &Repository, layer: Digest, base: Option<Digest>) -> Outcome {
        let against = async |base| {
            let key = Key { repository: repository.name.repository(), layer, packing: Packing::Smallest(base) };
            self.cache.get(key, &repository.quota.edge, self.clone().repack(repository.clone(), layer, base)).await
        };
        match against(base).await {
            Err(why) if why.cause() == Cause::Unsupported && base.is_some() => against(None).await,
            outcome => outcome,
        }
    }

    async fn download(self: Arc<Self>, mut repository: Repository, digest: Digest) -> Outcome {
        let _place = self.downloads.acquire().await;
        // Others may wait for it with other credentials.
        let for_all = |why: PullFailure| if why.cause() == Cause::Denied { PullFailure::unavailable(why) } else { why };
        let body = repository.blob(digest).await.map_err(for_all)?.bytes_stream();
        let mut body =
            SyncIoBridge::new(StreamReader::new(body.map_err(|error| io::Error::other(error.without_url()))));
        let cache = self.cache.clone();
        let written =
            blocking(move || write(&cache, Form::Original, |spool| io::copy(&mut body, spool).map(drop))).await;
        let failed =
            |why| PullFailure::unavailable(format!("cannot fetch {digest} from {}: {why}", repository.name.registry));
        let blob = written.map_err(|error| failed(error.to_string()))?;
        if blob.digest != digest {
            return Err(failed("it does not match its digest".into()));
        }
        self.count(Form::Original);
        Ok(blob.into())
    }

    /// It fails as `Unsupported` if no patch can be made against that base.
    async fn repack(self: Arc<Self>, repository: Repository, layer: Digest, base: Option<Digest>) -> Outcome {
        let original = self.original(&repository, layer).await?;
        let base = OptionFuture::from(base.map(|base| self.base(&repository, base))).await.transpose()?;
        let _own_place = repository.quota.packing.acquire().await;
        let _place = self.packings.acquire().await;
        let (cache, new, is_patch) = (self.cache.clone(), original.clone(), base.is_some());
        let packed = blocking(move || match base {
            Some(base) => make_patch(&cache, &base.content, &new.content),
            None => pack(&cache, &new.content),
        });
        match packed.await.inspect_err(|error| tracing::info!(%error, %layer, "a layer crosses in a larger form")) {
            Ok(blob) if blob.content.size < original.content.size - original.content.size / MIN_SAVING => {
                self.count(blob.form);
                Ok(blob.into())
            }
            Err(error) if is_patch => Err(PullFailure::new(Cause::Unsupported, error)),
            _ => Ok(original),
        }
    }

    /// A base is worth some tries, since a whole fleet takes the whole layer without it.
    async fn base(self: &Arc<Self>, repository: &Repository, base: Digest) -> Outcome {
        let mut pauses = BASE_PAUSES.iter();
        loop {
            let why = match self.original(repository, base).await {
                Err(why) if why.cause() != Cause::Throttled => why,
                outcome => return outcome,
            };
            match pauses.next().filter(|_| why.cause() != Cause::NotFound) {
                Some(pause) => tokio::time::sleep(*pause).await,
                None => return Err(PullFailure::new(Cause::Unsupported, why)),
            }
        }
    }

    fn count(&self, form: Form) {
        let name = match form {
            Form::Original => "original",
            Form::Zstd => "zstd",
            Form::Patch => "patch",
        };
        self.made.get_or_create(&[("form", name)]).inc();
    }
}

fn write(
    cache: &Arc<Cache>,
    form: Form,
    fill: impl FnOnce(&mut BufWriter<Hashing<Spool>>) -> io::Result<()>,
) -> io::Result<Blob> {
    let mut writer = BufWriter::with_capacity(BUFFER, Hashing::new(cache.spool()?));
    fill(&mut writer)?;
    let (content, digest) = writer.into_inner()?.finish();
    Ok(Blob { form, digest, content: content.finish() })
}

fn compress(cache: &Arc<Cache>, form: Form, plain: impl Read, level: i32) -> io::Result<Blob> {
    write(cache, form, |spool| {
        let mut packer = layer::packer(spool, level)?;
        layer::copy(plain, &mut packer)?;
        packer.finish()?.flush()
    })
}

fn pack(cache: &Arc<Cache>, new: &Spool) -> io::Result<Blob> {
    compress(cache, Form::Zstd, layer::unpack(new.reader())?, QUICK_LEVEL)
}

fn make_patch(cache: &Arc<Cache>, base: &Spool, new: &Spool) -> io::Result<Blob> {
    let mut unpacked = BufWriter::with_capacity(BUFFER, cache.spool()?);
    layer::copy(layer::unpack(base.reader())?, &mut unpacked)?;
    let (base, mut blocks) = (unpacked.into_inner()?, cache.spool()?);
    let mut new = layer::unpack(new.reader())?.take(layer::MAX_UNPACKED + 1);
    diff(&base.file, &mut new, &mut blocks)?;
    if new.limit() == 0 {
        return Err(io::Error::other("the layer is too large when unpacked"));
    }
    drop(base);
    let level = if blocks.size <= MAX_THOROUGH { THOROUGH_LEVEL } else { QUICK_LEVEL };
    compress(cache, Form::Patch, blocks.reader(), level)
}
