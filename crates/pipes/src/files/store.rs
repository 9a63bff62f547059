//! The folder that files arrive in: which of them are wanted, and their bytes.

use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use object_store::{GetOptions, ObjectMeta, ObjectStore};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use waldelta_storage::{Folder, StorageError};
use wildmatch::WildMatch;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128};

use crate::definition::FilesInput;
use crate::error::{Error, Result};

const PIECE_BYTES: u64 = 2 << 20;
const PIECES_AHEAD: usize = 12;
/// Programs give these to a file that they are still writing.
const UNFINISHED: [&str; 6] =
    [".tmp", ".part", ".partial", ".crdownload", ".filepart", "._COPYING_"];

/// `**` stands for any number of folders.
fn matches(pattern: &[Option<WildMatch>], path: &[&str]) -> bool {
    match (pattern, path) {
        ([None, rest @ ..], _) => (0..=path.len()).any(|skipped| matches(rest, &path[skipped..])),
        ([Some(own), rest @ ..], [first, others @ ..]) => {
            own.matches(first) && matches(rest, others)
        }
        _ => pattern.is_empty() && path.is_empty(),
    }
}

/// One version of a file, as a listing has it.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) meta: ObjectMeta,
    /// A hash of its path inside `files.url`, which a move of that folder leaves as it is.
    pub(super) id: u128,
    pub(super) tag: u64,
}

impl Listed {
    pub(super) fn name(&self) -> &str {
        self.meta.location.as_ref()
    }

    fn pieces(&self) -> u64 {
        self.meta.size.div_ceil(PIECE_BYTES)
    }
}

pub(super) struct Store {
    pub(super) location: String,
    objects: Arc<dyn ObjectStore>,
    pattern: Vec<Option<WildMatch>>,
}

/// The store's messages speak of the lake's keys.
fn in_own_words(error: StorageError) -> Error {
    let text = error
        .to_string()
        .replace("the lake's URL", "files.url")
        .replace("lake.options", "files.options");
    if error.is_misconfiguration() { Error::Stopped(text) } else { Error::Unavailable(text) }
}

impl Store {
    pub(super) fn open(input: &FilesInput, lake: &Folder) -> Result<Self> {
        let folder = Folder::open(&input.store()).map_err(in_own_words)?;
        let location = folder.location().to_owned();
        if format!("{}/", lake.location()).starts_with(&format!("{location}/")) {
            return Err(Error::Stopped(
                "files.url has the lake inside it. Give the files a folder of their own".into(),
            ));
        }
        let mut parts = Vec::from_iter(input.pattern.split('/').filter(|part| !part.is_empty()));
        parts.dedup_by(|one, two| (*one, *two) == ("**", "**"));
        let pattern = parts
            .into_iter()
            .map(|part| (part != "**").then(|| WildMatch::new_case_insensitive(part)));
        Ok(Self { location, objects: folder.as_unsorted_store(), pattern: pattern.collect() })
    }

    pub(super) fn is_local(&self) -> bool {
        !self.location.contains("://")
    }

    fn is_wanted(&self, name: &str) -> bool {
        let parts = Vec::from_iter(name.split('/'));
        let is_hidden = |part: &&str| part.starts_with(['.', '_']) || part.starts_with("~$");
        !parts.iter().any(is_hidden)
            && !UNFINISHED.iter().any(|end| name.ends_with(end))
            && matches(&self.pattern, &parts)
    }

    /// Passes each wanted file to `visit`, in no order. Returns how many files have names that cannot be read.
    pub(super) async fn list(&self, mut visit: impl FnMut(Listed)) -> Result<u64> {
        if self.is_local() && !std::path::Path::new(&self.location).is_dir() {
            return Err(Error::Unavailable(format!(
                "{} is not a folder. Create it, or correct files.url",
                self.location
            )));
        }
        let (mut all, mut unnamed) = (self.objects.list(None), 0);
        while let Some(meta) = all.next().await {
            match meta {
                Ok(meta) if meta.size > 0 && self.is_wanted(meta.location.as_ref()) => {
                    let id = xxh3_128(meta.location.as_ref().as_bytes());
                    let version = meta
                        .e_tag
                        .clone()
                        .unwrap_or_else(|| format!("{} {}", meta.size, meta.last_modified));
                    visit(Listed { id, tag: xxh3_64(version.as_bytes()), meta });
                }
                Ok(_) => {}
                Err(object_store::Error::InvalidPath { .. }) if self.is_local() => unnamed += 1,
                Err(error) => {
                    return Err(in_own_words(StorageError::from_store(
                        self.location.clone(),
                        &error,
                    )));
                }
            }
        }
        Ok(unnamed)
    }

    /// Fetches these files in order, a little ahead of their reader. Each piece is of the listed version, or fails.
    pub(super) fn download(&self, files: Vec<Listed>) -> Download {
        let (objects, location) = (self.objects.clone(), self.location.clone());
        let fetch = move |(meta, number): (ObjectMeta, u64)| {
            let (objects, location) = (objects.clone(), format!("{location}/{}", meta.location));
            let range = number * PIECE_BYTES..meta.size.min((number + 1) * PIECE_BYTES);
            let options = GetOptions {
                range: Some(range.into()),
                if_match: meta.e_tag.clone(),
                ..Default::default()
            };
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                objects.get_opts(&meta.location, options).await?.bytes().await
            }));
            task.map(move |fetched| match fetched.map_err(|_| Error::Interrupted)? {
                Ok(bytes) => Ok(bytes),
                Err(
                    object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. },
                ) => Err(Error::Interrupted),
                Err(error) => Err(match StorageError::from_store(location, &error) {
                    StorageError::Unavailable { reason, .. }
                        if reason.contains("Permission denied") =>
                    {
                        Error::Unreadable("waldelta's user may not read it".into())
                    }
                    other => in_own_words(other),
                }),
            })
        };
        let count = files.len();
        let pieces = files
            .into_iter()
            .flat_map(|file| (0..file.pieces()).map(move |number| (file.meta.clone(), number)));
        Download {
            pieces: stream::iter(pieces).map(fetch).buffered(PIECES_AHEAD).boxed(),
            unopened: count,
        }
    }
}

/// A file that has changed or gone since it was listed gives [`Error::Interrupted`].
pub(super) struct Download {
    pieces: BoxStream<'static, Result<Bytes>>,
    unopened: usize,
}

impl Download {
    pub(super) fn is_done(&self) -> bool {
        self.unopened == 0
    }

    /// `file` must be the next one, and the one before it must have been read to its end.
    pub(super) fn open(&mut self, file: &Listed) -> Content<'_> {
        self.unopened -= 1;
        Content { download: self, unread: file.pieces(), piece: Bytes::new(), hash: Xxh3::new() }
    }
}

pub(super) struct Content<'a> {
    download: &'a mut Download,
    unread: u64,
    piece: Bytes,
    hash: Xxh3,
}

impl Content<'_> {
    /// Reads the rest, and returns a hash of all the file's bytes.
    pub(super) fn finish(mut self) -> Result<u64> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(self.hash.digest())
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() && self.unread > 0 {
            let next = Handle::current()
                .block_on(self.download.pieces.next())
                .unwrap_or(Err(Error::Interrupted));
            (self.piece, self.unread) = (next.map_err(io::Error::other)?, self.unread - 1);
            self.hash.update(&self.piece);
        }
        (&mut self.piece).reader().read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_folders_only_where_it_says_so() {
        let is_match = |pattern: &str, path: &str| {
            let parts = pattern
                .split('/')
                .map(|part| (part != "**").then(|| WildMatch::new_case_insensitive(part)));
            matches(&Vec::from_iter(parts), &Vec::from_iter(path.split('/')))
        };
        assert!(
            is_match("**/*.csv", "a.CSV")
                && is_match("**/*.csv", "2026/01/a.csv")
                && is_match("in/**", "in/a/b")
        );
        assert!(
            !is_match("*.csv", "2026/a.csv")
                && !is_match("**/*.csv", "a.csv.gz")
                && !is_match("a/*", "a")
        );
    }
}
