//! The thread that writes and reads spools' blocks, in the order in which it is asked.
//!
//! Messages have the text of masked columns, so each file is encrypted under a key that is only in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use tokio::sync::{Notify, oneshot};
use waldelta_model::Lsn;

use super::records::TAG_BYTES;
use super::{Cursor, Reading, Records};

/// With more than this on its way to the disk, the stream must pause.
const MOST_UNWRITTEN_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) start: Cursor,
    size: usize,
    /// Where it lies in the file.
    offset: u64,
    /// The start of the commit record of its last transaction.
    pub(super) newest: Lsn,
    /// Whether that transaction was cut short by a reconnection, and is to be left out.
    pub(super) is_cut_short: bool,
}

impl Block {
    pub(super) fn after(previous: Option<&Block>, start: Cursor, size: usize, newest: Lsn) -> Self {
        let offset = previous.map_or(0, |block| block.offset + (block.size + TAG_BYTES) as u64);
        Self { start, size, offset, newest, is_cut_short: false }
    }

    pub(super) fn end(&self) -> Cursor {
        self.start + self.size as u64
    }

    /// No two blocks of a spool have the same start.
    fn nonce(&self) -> Nonce {
        let start = self.start.to_le_bytes();
        Nonce::assume_unique_for_key(std::array::from_fn(|byte| *start.get(byte).unwrap_or(&0)))
    }
}

/// It is created by its first write.
#[derive(Default)]
pub(super) struct SpoolFile {
    opened: OnceLock<(File, LessSafeKey)>,
    failure: OnceLock<io::Error>,
}

impl SpoolFile {
    /// Fails once any write has.
    pub(super) fn check(&self) -> io::Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }

    fn open(&self, directory: &Path) -> io::Result<&(File, LessSafeKey)> {
        self.check()?;
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        std::fs::create_dir_all(directory)?;
        // The cipher library's own generator would take 40 ms to seed itself.
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(io::Error::other)?;
        let key = UnboundKey::new(&AES_128_GCM, &secret).map_err(io::Error::other)?;
        let opened = (tempfile::tempfile_in(directory)?, LessSafeKey::new(key));
        Ok(self.opened.get_or_init(|| opened))
    }

    fn write(&self, directory: &Path, block: Block, Records(mut bytes): Records) -> io::Result<()> {
        let (file, key) = self.open(directory)?;
        key.seal_in_place_append_tag(block.nonce(), Aad::empty(), &mut bytes)
            .map_err(io::Error::other)?;
        file.write_all_at(&bytes, block.offset)
    }

    fn read(&self, directory: &Path, blocks: &[Block], cursor: Cursor) -> io::Result<Records> {
        let ((file, key), mut all) = (self.open(directory)?, Records::default());
        for block in blocks {
            let mut bytes = vec![0; block.size + TAG_BYTES];
            file.read_exact_at(&mut bytes, block.offset)?;
            key.open_in_place(block.nonce(), Aad::empty(), &mut bytes).map_err(io::Error::other)?;
            bytes.truncate(block.size);
            bytes.drain(..cursor.saturating_sub(block.start) as usize);
            if block.is_cut_short {
                let records = Records(bytes);
                for (commit, message) in records.iter().filter(|(it, _)| it.start != block.newest) {
                    all.push(commit, message);
                }
            } else if all.0.is_empty() {
                all.0 = bytes;
            } else {
                all.0.append(&mut bytes);
            }
        }
        Ok(all)
    }

    /// Where the file system cannot, the space comes back when the spool ends.
    fn free_before(&self, block: Block) {
        #[cfg(target_os = "linux")]
        if let Some((file, _)) = self.opened.get() {
            use rustix::fs::{FallocateFlags as Flags, fallocate};
            let _ = fallocate(file, Flags::PUNCH_HOLE | Flags::KEEP_SIZE, 0, block.offset);
        }
    }
}

type Task = Box<dyn FnOnce(&Shared) + Send>;

struct Shared {
    directory: PathBuf,
    bytes: AtomicI64,
    unwritten: AtomicUsize,
    progress: Notify,
}

/// The thread starts on first need, and ends with the last clone.
#[derive(Clone)]
pub(crate) struct SpoolDisk {
    shared: Arc<Shared>,
    tasks: Arc<OnceLock<mpsc::Sender<Task>>>,
}

impl SpoolDisk {
    pub(crate) fn new(directory: PathBuf) -> Self {
        let (bytes, unwritten, progress) = Default::default();
        Self {
            shared: Arc::new(Shared { directory, bytes, unwritten, progress }),
            tasks: Arc::default(),
        }
    }

    /// The size of all its spools.
    pub(crate) fn bytes(&self) -> u64 {
        self.shared.bytes.load(Relaxed).max(0) as u64
    }

    /// Whether the disk is slower than the stream, which must then pause.
    pub(crate) fn is_behind(&self) -> bool {
        self.shared.unwritten.load(Relaxed) > MOST_UNWRITTEN_BYTES
    }

    /// Returns when a read has ended, or the disk has stopped being behind.
    pub(crate) async fn progress(&self) {
        self.shared.progress.notified().await;
    }

    pub(super) fn count(&self, bytes: i64) {
        self.shared.bytes.fetch_add(bytes, Relaxed);
    }

    fn run(&self, task: impl FnOnce(&Shared) + Send + 'static) {
        let tasks = self.tasks.get_or_init(|| {
            let ((sender, tasks), shared) = (mpsc::channel::<Task>(), self.shared.clone());
            std::thread::spawn(move || tasks.into_iter().for_each(|task| task(&shared)));
            sender
        });
        // If the thread has died, each later read says so.
        let _ = tasks.send(Box::new(task));
    }

    pub(super) fn write(&self, file: &Arc<SpoolFile>, block: Block, records: Records) {
        let file = file.clone();
        self.shared.unwritten.fetch_add(block.size, Relaxed);
        self.run(move |shared| {
            if let Err(error) = file.write(&shared.directory, block, records) {
                file.failure.get_or_init(|| error);
            }
            if shared.unwritten.fetch_sub(block.size, Relaxed) > MOST_UNWRITTEN_BYTES {
                shared.progress.notify_one();
            }
        });
    }

    pub(super) fn read(
        &self,
        file: &Arc<SpoolFile>,
        blocks: Vec<Block>,
        cursor: Cursor,
    ) -> Reading {
        let (file, (sender, reading)) = (file.clone(), oneshot::channel());
        self.run(move |shared| {
            let _ = sender.send(file.read(&shared.directory, &blocks, cursor));
            shared.progress.notify_one();
        });
        reading
    }

    pub(super) fn free_before(&self, file: &Arc<SpoolFile>, block: Block) {
        let file = file.clone();
        self.run(move |_| file.free_before(block));
    }

    /// Closing a large file takes a while.
    pub(super) fn close(&self, file: Arc<SpoolFile>) {
        self.run(move |_| drop(file));
    }
}
