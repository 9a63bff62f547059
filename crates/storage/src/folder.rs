use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::{Path, PathPart};
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use url::Url;

use crate::error::{describe, is_full};
use crate::listing::KernelStore;
use crate::local::{self, DurableDisk};
use crate::recent::RecentWrites;
use crate::{StorageError, Upload, cloud, is_disk_full};

/// No `Debug`: the options can hold keys.
#[derive(Clone, Default)]
pub struct LakeSettings {
    pub url: String,
    pub options: BTreeMap<String, String>,
    /// Whether the cloud's instance metadata service may be asked for credentials.
    pub instance_credentials: bool,
}

/// The lake, or a folder in it.
#[derive(Clone)]
pub struct Folder {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    location: String,
    is_local: bool,
    /// None on a local disk.
    recent: Option<Arc<RecentWrites>>,
    reads_recent: bool,
}

/// A file directly inside a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
    /// Changes with the content.
    pub tag: Option<String>,
}

impl Entry {
    /// Whether this is a write in progress, or one that a crash cut short.
    pub fn is_unfinished(&self) -> bool {
        self.name.rsplit('/').next().is_some_and(|name| name.starts_with(local::UNFINISHED))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutOutcome {
    Written,
    /// The store's answer was unclear, but reading the name back found these very bytes.
    FoundWritten,
    /// Somebody else's bytes have the name.
    Taken,
}

/// The client does not repeat a conditional put or a bulk delete whose connection broke. Ours can be
/// repeated, and some stores close a pooled connection after each refusal.
async fn again_if_cut_off<T, F>(request: impl Fn() -> F) -> object_store::Result<T>
where
    F: Future<Output = object_store::Result<T>>,
{
    let was_cut_off = |error: &object_store::Error| {
        let causes =
            std::iter::successors(std::error::Error::source(error), |cause| cause.source());
        let mut transport = causes.filter_map(|cause| cause.downcast_ref::<HttpError>());
        transport
            .any(|cause| !matches!(cause.kind(), HttpErrorKind::Connect | HttpErrorKind::Timeout))
    };
    match request().await {
        Err(error) if was_cut_off(&error) => request().await,
        result => result,
    }
}

impl Folder {
    /// Opens no connection and creates nothing.
    pub fn open(settings: &LakeSettings) -> Result<Folder, StorageError> {
        let invalid = |reason: String| StorageError::InvalidUrl { reason };
        if !settings.url.contains("://") {
            return Self::on_disk(settings.url.clone().into(), settings);
        }
        let url = Url::parse(&settings.url).map_err(|error| invalid(error.to_string()))?;
        if url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(invalid("credentials and options belong in lake.options".into()));
        }
        let store = match url.scheme() {
            "file" => {
                let path = url.to_file_path();
                let path = path.map_err(|()| invalid("file:// takes an absolute path".into()))?;
                return Self::on_disk(path, settings);
            }
            "s3" | "s3a" => cloud::s3(settings)?,
            "az" | "abfs" | "abfss" => cloud::azure(settings)?,
            "gs" => cloud::gcs(settings)?,
            other => return Err(invalid(format!("{other}:// is not supported"))),
        };
        let prefix = Path::from_url_path(url.path()).map_err(|error| invalid(error.to_string()))?;
        let location = settings.url.trim_end_matches('/').to_owned();
        let recent = Some(Arc::default());
        Ok(Folder { store, prefix, location, is_local: false, recent, reads_recent: false })
    }

    fn on_disk(path: PathBuf, settings: &LakeSettings) -> Result<Folder, StorageError> {
        if let Some(key) = settings.options.keys().next() {
            return Err(StorageError::UnknownOption { key: key.clone(), store: "a local lake" });
        }
        let invalid = |reason: String| StorageError::InvalidUrl { reason };
        let path = match (path.strip_prefix("~"), dirs::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        };
        let mut resolved = PathBuf::new();
        for part in std::path::absolute(path).map_err(|e| invalid(e.to_string()))?.components() {
            if part == Component::ParentDir {
                resolved = resolved.canonicalize().unwrap_or(resolved);
                resolved.pop();
            } else {
                resolved.push(part);
            }
        }
        Ok(Folder {
            store: Arc::new(DurableDisk::default()),
            prefix: Path::from_absolute_path(&resolved).map_err(|e| invalid(e.to_string()))?,
            location: resolved.display().to_string(),
            is_local: true,
            recent: None,
            reads_recent: false,
        })
    }

    pub fn child(&self, relative: &str) -> Folder {
        Folder { prefix: self.path(relative), location: self.locate(relative), ..self.clone() }
    }

    /// The same folder, in which [`Folder::get_ranges`] and [`Folder::as_store`] take from memory the small files
    /// that this process has just written by [`Folder::upload`] or [`Folder::put_if_absent`].
    pub fn remembering(&self) -> Folder {
        Folder { reads_recent: true, ..self.clone() }
    }

    /// Call if somebody else may have given other bytes to a name that we wrote here.
    pub async fn forget_writes(&self) {
        if let Some(recent) = &self.recent {
            recent.forget(&self.prefix).await;
        }
    }

    fn memory(&self) -> Option<Arc<dyn ObjectStore>> {
        self.recent.as_ref().filter(|_| self.reads_recent).map(|recent| recent.files.clone() as _)
    }

    /// The path or URL, as a reader would be given it.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// The error to expect of a write, if this is on a local disk that is full.
    pub fn check_space(&self) -> Result<(), StorageError> {
        if self.is_local && is_disk_full(self.location.as_ref()) {
            let (location, reason) = (self.location.clone(), "its disk has no room left".into());
            return Err(StorageError::Full { location, reason });
        }
        Ok(())
    }

    /// This folder as a store of its own, for libraries that want one.
    pub fn as_store(&self) -> Arc<dyn ObjectStore> {
        let inside = |store| Arc::new(PrefixStore::new(store, self.prefix.clone())) as _;
        Arc::new(KernelStore {
            store: inside(self.store.clone()),
            memory: self.memory().map(inside),
        })
    }

    /// As [`Folder::as_store`], with listings that come in no order and so need no memory.
    pub fn as_unsorted_store(&self) -> Arc<dyn ObjectStore> {
        Arc::new(PrefixStore::new(self.store.clone(), self.prefix.clone()))
    }

    fn path(&self, relative: &str) -> Path {
        let parts = relative.split('/').filter(|part| !part.is_empty());
        // Names are taken as the store spells them: another engine's can have a `%` in them.
        parts.fold(self.prefix.clone(), |path, part| {
            path.join(PathPart::parse(part).unwrap_or_else(|_| part.into()))
        })
    }

    fn locate(&self, relative: &str) -> String {
        format!("{}/{relative}", self.location)
    }

    fn failed(&self, name: &str) -> impl Fn(object_store::Error) -> StorageError {
        move |error| StorageError::from_store(self.locate(name), &error)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>, StorageError> {
        match async { self.store.get(&self.path(name)).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(name)(error)),
        }
    }

    pub async fn get_ranges(
        &self,
        name: &str,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>, StorageError> {
        if let Some(memory) = self.memory()
            && let Ok(remembered) = memory.get_ranges(&self.path(name), ranges).await
        {
            return Ok(remembered);
        }
        self.store.get_ranges(&self.path(name), ranges).await.map_err(self.failed(name))
    }

    pub async fn exists(&self, name: &str) -> Result<bool, StorageError> {
        match self.store.head(&self.path(name)).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(self.failed(name)(error)),
        }
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StorageError> {
        self.store.put(&self.path(name), bytes.into()).await.map(drop).map_err(self.failed(name))
    }

    /// Writes `bytes`, which must be unique to this attempt, unless the name is taken.
    ///
    /// Any failure is unclear: the write may have landed with its reply lost, and even "already
    /// exists" may be the client's retry meeting its own first attempt. So the name is read back.
    /// After an error the write may still land later.
    pub async fn put_if_absent(
        &self,
        name: &str,
        bytes: Bytes,
    ) -> Result<PutOutcome, StorageError> {
        let Err(error) = self.create(name, &bytes).await else {
            if let Some(recent) = &self.recent {
                recent.note(&self.path(name), &bytes).await;
            }
            return Ok(PutOutcome::Written);
        };
        // On disk no reply gets lost, and a file that is there after a failed fsync is not durable.
        if self.is_local && !matches!(error, object_store::Error::AlreadyExists { .. }) {
            return Err(self.failed(name)(error));
        }
        match self.get(name).await? {
            Some(found) if found == bytes => Ok(PutOutcome::FoundWritten),
            Some(_) => Ok(PutOutcome::Taken),
            None => Err(self.failed(name)(error)),
        }
    }

    async fn create(&self, name: &str, bytes: &Bytes) -> object_store::Result<()> {
        let path = self.path(name);
        let put = || self.store.put_opts(&path, bytes.clone().into(), PutMode::Create.into());
        again_if_cut_off(put).await.map(drop)
    }

    /// Starts a file of unknown length. Call it, and use the result, on a blocking thread.
    pub fn upload(&self, name: &str) -> Upload {
        Upload::new(self.store.clone(), self.recent.clone(), self.path(name), self.locate(name))
    }

    /// The files directly inside, by name, and the names of the folders inside.
    pub async fn list_all(&self) -> Result<(Vec<Entry>, Vec<String>), StorageError> {
        let listed = self.store.list_with_delimiter(Some(&self.prefix)).await;
        let listed = listed.map_err(self.failed(""))?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        let entry = |object: &object_store::ObjectMeta| Entry {
            name: name(&object.location),
            size: object.size,
            modified: object.last_modified.into(),
            tag: object.e_tag.clone(),
        };
        let mut files: Vec<Entry> = listed.objects.iter().map(entry).collect();
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((files, listed.common_prefixes.iter().map(name).collect()))
    }

    /// The files directly inside, by name.
    pub async fn list(&self) -> Result<Vec<Entry>, StorageError> {
        Ok(self.list_all().await?.0)
    }

    /// A file that is gone already is no error.
    pub async fn delete(&self, names: &[String]) -> Result<(), StorageError> {
        let delete = || async {
            let paths: Vec<_> = names.iter().map(|name| Ok(self.path(name))).collect();
            let mut results = self.store.delete_stream(stream::iter(paths).boxed());
            while let Some(result) = results.next().await {
                match result {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        again_if_cut_off(delete).await.map_err(self.failed(""))
    }

    /// The paths of all files inside, at any depth and in no order.
    pub async fn list_deep(&self) -> Result<Vec<String>, StorageError> {
        let names = self.as_unsorted_store().list(None).map_ok(|file| file.location.to_string());
        names.try_collect().await.map_err(self.failed(""))
    }

    /// Deletes all that is inside. Returns how many files that were.
    pub async fn delete_all(&self) -> Result<usize, StorageError> {
        let names = self.list_deep().await?;
        // Until the log goes, what a crash leaves is still known as a table of ours.
        let (log, data): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| name.starts_with("_delta_log/"));
        self.delete(&data).await?;
        self.delete(&log).await?;
        // The name of a partition's directory has a value in it.
        if self.is_local && std::path::Path::new(&self.location).exists() {
            std::fs::remove_dir_all(&self.location).map_err(|error| StorageError::Unwritable {
                location: self.location.clone(),
                reason: error.to_string(),
            })?;
        }
        Ok(log.len() + data.len())
    }

    /// Call before relying on a file that another process wrote here: on disk, it may have been
    /// killed between naming the file and syncing the directory.
    pub async fn make_durable(&self) -> Result<(), StorageError> {
        if self.is_local {
            local::sync_directory(self.location.clone().into()).await.map_err(self.failed(""))?;
        }
        Ok(())
    }

    /// Checks that files can be written and deleted here, and that put-if-absent is honoured.
    pub async fn probe(&self) -> Result<(), StorageError> {
        use object_store::Error::{AlreadyExists, Generic, NotImplemented};
        let name = format!("{}probe-{}", local::UNFINISHED, uuid::Uuid::new_v4());
        let (content, location) = (Bytes::from("probe"), self.location.clone());
        let create = || self.create(&name, &content);
        self.check_space()?;
        match create().await {
            Ok(()) | Err(AlreadyExists { .. }) => {}
            Err(NotImplemented { .. }) => return Err(StorageError::NoConditionalPut { location }),
            Err(error) if is_full(&error) => return Err(self.failed("")(error)),
            Err(error @ Generic { .. }) if !self.is_local => return Err(self.failed("")(error)),
            Err(error) => {
                return Err(StorageError::Unwritable { location, reason: describe(&error) });
            }
        }
        let second = create().await;
        self.delete(std::slice::from_ref(&name)).await?;
        match second {
            Err(AlreadyExists { .. }) => Ok(()),
            Ok(()) => Err(StorageError::NoConditionalPut { location }),
            Err(error) => Err(self.failed("")(error)),
        }
    }
}
