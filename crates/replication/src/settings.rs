use std::path::PathBuf;
use std::time::Duration;

use waldelta_model::{Selection, TableDef, TableOptions};
use waldelta_storage::{LakeSettings, is_disk_full};
use waldelta_wal_reader::{Address, CopyLimits, Publications};

use crate::error::Error;
use crate::transform::{MaskKey, Shape};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnGap {
    #[default]
    Stop,
    Resync,
}

/// `docs/configuration.md` describes each. No `Debug`: some hold secrets.
#[derive(Clone)]
pub struct Settings {
    pub name: String,
    pub cache_dir: PathBuf,
    pub source: Address,
    pub publication: Option<String>,
    pub copy_source: Option<Address>,
    pub on_gap: OnGap,
    pub max_retained_wal: Option<u64>,
    pub lake: LakeSettings,
    /// None if it is not configured.
    pub retention: Option<Duration>,
    pub state: Option<Address>,
    pub interval: Duration,
    pub memory: usize,
    pub copy: CopyLimits,
    pub max_spool: u64,
    pub selection: Selection,
    pub mask_key: Option<MaskKey>,
}

impl Settings {
    #[doc(hidden)]
    pub fn shape(&self, table: &TableDef, options: &TableOptions) -> Result<Shape, String> {
        Shape::new(table, options, self.mask_key.as_ref())
    }

    pub(crate) fn spool_error(&self, error: std::io::Error) -> Error {
        Error::Spool { directory: self.cache_dir.display().to_string(), error }
    }

    #[doc(hidden)]
    pub fn check_cache_space(&self) -> Result<(), String> {
        match is_disk_full(&self.cache_dir) {
            true => Err(format!(
                "the disk of the cache at {} is full. Free some space, or change cache_dir",
                self.cache_dir.display()
            )),
            false => Ok(()),
        }
    }

    #[doc(hidden)]
    pub fn retention(&self) -> Duration {
        self.retention.unwrap_or(Duration::from_secs(7 * 86_400))
    }

    #[doc(hidden)]
    pub fn publications(&self) -> Publications {
        let name = self.publication.clone().unwrap_or_else(|| self.name.clone());
        Publications { name, is_own: self.publication.is_none() }
    }

    /// One batch is decoded while another is written, and writing takes a copy of its rows. The
    /// cap keeps Arrow's 32-bit offsets safe beside the largest value that Postgres can send.
    pub(crate) fn batch_bytes(&self) -> usize {
        (self.memory / 3).min(512 << 20)
    }

    pub(crate) fn row_group_bytes(&self) -> usize {
        (self.memory / 8).clamp(1 << 20, 32 << 20)
    }
}
