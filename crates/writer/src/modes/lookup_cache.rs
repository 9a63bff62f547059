//! Keeps lookups from one run of changes to the next.

use std::collections::HashMap;

use super::lookup::Lookup;

/// What a writer has learnt of its files. All of it can be worked out again.
#[derive(Default)]
pub(crate) struct LookupCache {
    pub(crate) lookup: Lookup,
    /// The columns that `lookup` goes by.
    lookup_key: Vec<usize>,
    /// For `dedupe`: by path, a time that no row of the file is later than.
    pub(super) latest: HashMap<String, i64>,
}

impl LookupCache {
    /// The lookup by these columns. One by other columns is discarded.
    pub(super) fn lookup_by(&mut self, key: &[usize]) -> &mut Lookup {
        if self.lookup_key != key {
            (self.lookup, self.lookup_key) = (Lookup::default(), key.to_vec());
        }
        &mut self.lookup
    }
}
