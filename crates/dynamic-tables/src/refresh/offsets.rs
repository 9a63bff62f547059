//! The offsets by which a stage's commit says what its rows stand for.

use std::collections::BTreeSet;

use waldelta_model::Target;
use waldelta_writer::Version;

use crate::engine::now_micros;
use crate::error::Result;
use crate::plan::Input;

/// Clocks of several machines may differ by this many microseconds.
const CLOCK_SKEW: i64 = 60_000_000;
const DIGEST_BITS: u32 = 24;

/// The offset that holds the time of a refresh, in microseconds since 1970.
pub(crate) const TIME: &str = "time";

/// The tables that its earlier SQL read. Old versions still have their values, so a purge must reach it.
pub(super) const FORMER_INPUTS_PROPERTY: &str = "waldelta.sql.former_inputs";

/// The reverse of [`offset_name`]. None for a hidden table and for the time.
pub(crate) fn target_of(offset_name: &str) -> Option<Target> {
    Target::try_from(offset_name.rsplit_once('@')?.0.to_owned()).ok()
}

/// The name under which a commit records an input's version. A table that is made anew has another.
pub(crate) fn offset_name(input: &Input, version: &Version) -> String {
    match input {
        Input::Table(target) => format!("{target}@{}", version.table_id()),
        Input::State(_) => format!("@{}", version.table_id()),
    }
}

/// The tables that any version of a dynamic table has come from, also under earlier SQL.
pub(crate) fn tables_ever_read(head: &Version) -> Result<BTreeSet<Target>> {
    let former = head.property(FORMER_INPUTS_PROPERTY).map(serde_json::from_str);
    let mut tables: BTreeSet<Target> = former.and_then(|parsed| parsed.ok()).unwrap_or_default();
    let names = head.offsets_at(head.number)?.unwrap_or_default().into_keys();
    tables.extend(names.filter_map(|name| target_of(&name)));
    Ok(tables)
}

/// The name and the value of an offset that tells a version from another with the same number. Offsets may not
/// go back, so the number comes first, and then some bits of the digest.
pub(super) fn check_offset(version: &Version) -> (String, u64) {
    let digest = version.digest() >> (u64::BITS - DIGEST_BITS);
    (format!("check/{}", version.table_id()), version.number << DIGEST_BITS | digest)
}

/// Whether a recorded time came from a clock that was wrong.
pub(super) fn is_in_future(time: u64) -> bool {
    time as i64 > now_micros() + CLOCK_SKEW
}
