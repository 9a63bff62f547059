//! Puts the pieces of a copy together, so that rows which were read again replace their earlier forms.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use uuid::Uuid;
use waldelta_model::{Cell, Lsn, Oid, SOURCE_ATTNUM, Stamp};
use waldelta_wal_reader::Table;
use waldelta_writer::{Assembly, RowBuilder, StagedCopy};

use super::CopyRequest;
use super::progress::{Progress, Saving};
use super::record::{Content, Record};
use crate::error::Error;
use crate::fingerprint::region;
use crate::runtime::blocking;
use crate::transform::{Matcher, Shape, is_key};

/// A copy whose rows have all been read. Putting it together needs no snapshot.
pub(super) struct Read {
    pub(super) record: Record,
    pub(super) progress: Option<Arc<Progress>>,
}

/// The texts of keys, by the relation under which their changes arrived.
type Keys = BTreeMap<Oid, BTreeSet<Vec<String>>>;

/// The keys of these segments that matter at a snapshot. None if a segment is lost.
pub(super) async fn touched_keys(
    progress: &Progress,
    record: &Record,
    segments: &[Uuid],
    snapshot: Lsn,
) -> Result<Option<Keys>, Error> {
    let (mut all, earliest) = (Keys::new(), record.leaves.values().map(|leaf| leaf.since).min());
    let since = |oid: Oid| match record.via_root == Some(oid) {
        true => earliest,
        false => record.leaves.get(&oid).map(|leaf| leaf.since),
    };
    for &segment in segments {
        let Some(touches) = progress.load_keys(segment).await? else { return Ok(None) };
        for (oid, key, [first, last]) in touches {
            if first < snapshot && since(oid).is_some_and(|since| since <= last) {
                all.entry(oid).or_default().insert(key);
            }
        }
    }
    Ok(Some(all))
}

/// Gives each key that arrived under the root's name to those of `leaves` that may have its row.
pub(super) fn by_leaf(mut keys: Keys, table: &Table, shape: &Shape, leaves: &[Oid]) -> Keys {
    let root = table.definition.oid;
    let Some(of_root) = table.via_root.then(|| keys.remove(&root)).flatten() else { return keys };
    let rows = Vec::from_iter(
        of_root.iter().map(|key| (key, row_with_key(table, root, key, Cell::Unchanged))),
    );
    for &leaf in leaves {
        let matcher = region(&table.bounds, leaf)
            .and_then(|region| Matcher::new(&region, &table.definition, shape));
        let may_have =
            |row: &[Cell<'_>]| matcher.as_ref().and_then(|it| it.matches(row)) != Some(false);
        let own = rows.iter().filter(|(_, row)| may_have(row)).map(|(key, _)| (*key).clone());
        keys.entry(leaf).or_default().extend(own);
    }
    keys
}

/// The journal lacks keys, so the copy must start again.
pub(super) fn lose(progress: &Progress) -> Error {
    let mut state = progress.state();
    state.saving = Saving::GivenUp;
    let reason = "the record of its unfinished copy is incomplete, so the copy starts again".into();
    Error::Stalled { table: state.manifest.purpose.target.as_str().into(), reason }
}

impl Read {
    pub(super) fn nothing() -> Self {
        Self { record: Record::default(), progress: None }
    }

    /// The table at `snapshot`, which is the last one that was read at.
    pub(super) async fn assemble(
        self,
        request: &CopyRequest,
        table: &Arc<Table>,
        shape: &Shape,
        snapshot: Stamp,
    ) -> Result<StagedCopy, Error> {
        let Self { mut record, progress } = self;
        let rescued_values = record.pieces.iter().map(|piece| piece.rescued_values).sum();
        record.pieces.sort_by_key(|piece| {
            piece.pages().first().map_or((Oid::MAX, u64::MAX), |(leaf, pages)| (*leaf, pages.start))
        });
        let Some(progress) = progress.filter(|_| record.spans_snapshots(snapshot.lsn)) else {
            let files = record.pieces.into_iter().flat_map(|piece| piece.files).collect();
            return Ok(StagedCopy { files, snapshot, rescued_values });
        };
        let mut assembly = Assembly::new(&request.destination, shape.schema.clone(), snapshot);
        for piece in record.pieces.clone() {
            let keys = match &piece.content {
                Content::Keys(segments) => {
                    touched_keys(&progress, &record, segments, piece.snapshot)
                        .await?
                        .ok_or_else(|| lose(&progress))?
                }
                Content::Pages(_) => BTreeMap::new(),
            };
            let (table, shape) = (table.clone(), shape.clone());
            assembly = blocking(move || {
                let mut rows = RowBuilder::new(&shape.schema.columns);
                for (leaf, key) in
                    keys.iter().flat_map(|(leaf, keys)| keys.iter().map(move |key| (*leaf, key)))
                {
                    shape.project(&row_with_key(&table, leaf, key, Cell::Null), |cells| {
                        rows.push(|it| cells.get(it).copied().unwrap_or(Cell::Null))
                    });
                }
                assembly.supersede(&rows.finish()?)?;
                assembly.add(&piece.files, piece.snapshot != snapshot.lsn).map(|()| assembly)
            })
            .await?;
        }
        Ok(StagedCopy {
            files: blocking(move || assembly.finish()).await?,
            snapshot,
            rescued_values,
        })
    }
}

/// The columns outside the key have `rest`.
fn row_with_key<'a>(
    table: &'a Table,
    leaf: Oid,
    key: &'a [String],
    rest: Cell<'a>,
) -> Vec<Cell<'a>> {
    let mut texts = table.missing.get(&(leaf, SOURCE_ATTNUM)).into_iter().chain(key);
    let cell = |position| match is_key(&table.definition, position) {
        true => texts.next().map_or(Cell::Null, |text| Cell::Text(text.as_bytes())),
        false => rest,
    };
    (0..table.definition.columns.len()).map(cell).collect()
}
