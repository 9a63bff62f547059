//! How full a local disk is.

use std::path::Path;

use rustix::fs::{StatVfs, statvfs};

/// With less room than this, hardly a commit can be written.
const FULL_BELOW_BYTES: u64 = 1 << 20;

/// The disk of `path`, which need not exist yet.
fn disk_of(path: &Path) -> Option<StatVfs> {
    std::path::absolute(path).ok()?.ancestors().find_map(|folder| statvfs(folder).ok())
}

/// None if that is unknown, or the disk has no limit.
pub fn free_bytes(path: &Path) -> Option<u64> {
    // A file system that has no limit reports a total of zero.
    let disk = disk_of(path).filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether the disk of `path`, which need not exist yet, has no room left for data or for new files.
pub fn is_disk_full(path: &Path) -> bool {
    free_bytes(path).is_some_and(|bytes| bytes < FULL_BELOW_BYTES)
        || disk_of(path).is_some_and(|disk| disk.f_files > 0 && disk.f_favail == 0)
}
