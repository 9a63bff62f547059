//! Whether the stream shows each change to the rows of a table that is being copied.
//!
//! For an `append` table it shows only inserts, so an update could move a row unseen from the pages that are
//! still to be read to those that have been. So a large one with a key has its updates published too
//! while it is copied: see [`crate::tables::Publishing::Watched`].

use std::borrow::Cow;

use waldelta_model::Mode;
use waldelta_wal_reader::{Catalog, Operations, Table};

use super::CopyRequest;
use crate::error::Error;
use crate::selection::{Members, describe_wanted};

/// `table` as the publication of all changes has it, if that does have it. `catalog` must be at the same snapshot.
pub(super) async fn with_all_changes<'a>(
    catalog: Catalog<'_>,
    request: &CopyRequest,
    table: &'a Table,
) -> Result<Option<Cow<'a, Table>>, Error> {
    if request.source.operations() == Operations::All {
        return Ok(Some(Cow::Borrowed(table)));
    }
    let mut mirrored = request.source.clone();
    mirrored.options.shaping.mode = Mode::Mirror;
    let asked = [(&mirrored, Some(&table.definition))];
    let found = describe_wanted(catalog, &asked, &mut Members::default()).await?.pop().flatten();
    let has_same_rows = |other: &Table| {
        let (own, theirs) = (&table.definition, &other.definition);
        (&own.columns, &own.key, table.via_root) == (&theirs.columns, &theirs.key, other.via_root)
            && table.leaves().eq(other.leaves())
    };
    Ok(found.and_then(Result::ok).filter(|it| it.is_published && has_same_rows(it)).map(Cow::Owned))
}
