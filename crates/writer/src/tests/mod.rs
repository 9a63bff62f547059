//! Tests of the whole writer, on tables in a temporary directory.

mod arrow;
mod cells;

use std::sync::Arc;
use std::time::Duration;

use waldelta_model::Target;
use waldelta_storage::{Folder, LakeSettings};

use crate::{Destination, Lineage, Owner};

fn destination_in(directory: &tempfile::TempDir) -> Destination {
    let url = directory.path().join("lake").display().to_string();
    let lake = Folder::open(&LakeSettings { url, ..Default::default() }).unwrap();
    let owner = Owner {
        pipeline: uuid::Uuid::from_u128(7),
        name: "test".into(),
        lineage: Lineage::default(),
        forked_at: None,
        cache_dir: directory.path().join("cache"),
        retention: Duration::ZERO,
        row_group_bytes: 1,
        activity: Arc::default(),
    };

    Destination::new(owner.into(), &lake, &Target::try_from("t".to_owned()).unwrap())
}
