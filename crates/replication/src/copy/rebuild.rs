//! Gives a finished copy of a whole table to a writer.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use waldelta_model::{Shaping, TableDef};
use waldelta_state::Lapse;
use waldelta_writer::{Changes, StagedCopy, TableWriter, WriterError};

use super::CopyRequest;
use crate::transform::{Shape, now_hidden};

/// Goes into the copy's commit, so that a copy that was committed just before a crash is not made again.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopySource {
    pub(crate) definition: TableDef,
    pub(crate) shaping: Shaping,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) lapse: Option<Lapse>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) retains: bool,
}

#[derive(Clone)]
pub(crate) struct Rebuild {
    request: Arc<CopyRequest>,
    copy: StagedCopy,
    /// Whether the table's earlier rows stay.
    pub(crate) retains: bool,
    pub(crate) lapse: Option<Lapse>,
    /// The Delta version on which it was first staged.
    base: Arc<OnceLock<Option<u64>>>,
}

impl Rebuild {
    pub(super) fn new(
        request: Arc<CopyRequest>,
        copy: StagedCopy,
        retains: bool,
        lapse: Option<Lapse>,
    ) -> Self {
        Self { request, copy, retains, lapse, base: Arc::default() }
    }

    /// Whether some writer has had it, and may have committed it.
    pub(crate) fn was_staged(&self) -> bool {
        self.base.get().is_some()
    }

    /// Opens a writer with the copy staged. If the changes from before the snapshot must be recorded
    /// first, the copy is returned instead. This blocks, for as long as reshaping the table takes.
    pub(crate) fn stage(
        self,
        definition: &TableDef,
        shape: &Shape,
    ) -> Result<(TableWriter, Option<StagedCopy>), WriterError> {
        let Self { request, copy, retains, lapse, base } = self;
        let shaping = &request.source.options.shaping;
        let source =
            CopySource { definition: definition.clone(), shaping: shaping.clone(), lapse, retains };
        let source = serde_json::to_string(&source).unwrap_or_default();
        let reshaping = retains.then(|| request.reshaping(definition, shape));
        let mut writer =
            TableWriter::rebuild(&request.destination, shape.schema.clone(), reshaping, source)?;
        // A commit that seemed to fail may have got through, and its files cannot be added twice.
        let version = writer.head().map(|head| head.version);
        if *base.get_or_init(|| version) != version {
            return Err(WriterError::Altered {
                reason: "it got a commit while its copy waited".into(),
            });
        }
        if shaping.hides_any() {
            writer = writer.hiding_columns(now_hidden(
                request.last_covered.as_deref(),
                definition,
                shaping,
            ));
        }
        if retains && request.hold.is_some() {
            return Ok((writer, Some(copy)));
        }
        writer.stage(Changes::copying(shape.schema.clone(), copy))?;
        Ok((writer, None))
    }
}
