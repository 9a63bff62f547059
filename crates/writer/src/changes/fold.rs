//! Reduces a run of changes to the new rows that survive it and the stored rows that it ends.
//!
//! A table is treated as a multiset: an insert adds a row, and a delete takes away one row with
//! the key, the newest first. That is exact for unique keys, and for whole-row keys too, since
//! equal rows are interchangeable.

use foldhash::HashMap;

use super::Operation;
use crate::index::Key;

/// The version of a row that a new one replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Previous {
    None,
    New(u32),
    /// A position in [`Folded::ended`].
    Stored(u32),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Folded {
    /// For each new row, whether no later change ends it.
    pub(crate) survives: Vec<bool>,
    /// For each new row, the row that it replaces.
    pub(crate) previous: Vec<Previous>,
    /// For each delete, the row that it ends.
    deleted: Vec<Previous>,
    /// Keys of stored rows that must be found and deleted.
    pub(crate) ended: Vec<Key>,
    /// For each of those, its position among the old keys, if it was one.
    pub(crate) ended_as: Vec<Option<u32>>,
    /// Inserted keys that the changes had not met before.
    pub(crate) fresh: Vec<Key>,
}

/// One operation, with the numbers of its new row and its old key, and the row that it ends.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) new: Option<usize>,
    pub(crate) old: Option<usize>,
    pub(crate) ends: Previous,
}

impl Folded {
    pub(crate) fn steps(&self, operations: &[Operation]) -> Vec<Step> {
        let (mut new, mut old, mut deleted) = (0.., 0.., self.deleted.iter());
        let step = |operation: &Operation| {
            let has_old = matches!(operation, Operation::Replace | Operation::Delete);
            let new = if *operation == Operation::Delete { None } else { new.next() };
            let ends = new.map_or_else(|| deleted.next(), |row| self.previous.get(row));
            Step {
                new,
                old: if has_old { old.next() } else { None },
                ends: *ends.unwrap_or(&Previous::None),
            }
        };
        operations.iter().map(step).collect()
    }
}

/// With `upsert`, an insert ends any row that has its key.
pub(crate) fn fold(operations: &[Operation], new: &[Key], old: &[Key], upsert: bool) -> Folded {
    let mut folded = Folded {
        survives: vec![true; new.len()],
        previous: vec![Previous::None; new.len()],
        ..Folded::default()
    };
    if !upsert && operations.iter().all(|&operation| operation == Operation::Insert) {
        return folded;
    }
    // The surviving new rows with one key form a stack: its top, and each row's next one down.
    let mut top = HashMap::<Key, u32>::with_capacity_and_hasher(new.len(), Default::default());
    let mut below: Vec<Option<u32>> = Vec::with_capacity(new.len());
    let mut old = old.iter().copied().zip(0..);
    for &operation in operations {
        let row = below.len();
        let (ends, as_old) = match operation {
            Operation::Insert if !upsert => (None, None),
            Operation::Insert | Operation::Update => (Some(new[row]), None),
            Operation::Replace | Operation::Delete => old.next().unzip(),
        };
        let previous = match ends.map(|key| (key, top.remove(&key))) {
            None => Previous::None,
            Some((key, Some(ended))) => {
                top.extend(below[ended as usize].map(|next| (key, next)));
                folded.survives[ended as usize] = false;
                Previous::New(ended)
            }
            Some((key, None)) if operation == Operation::Insert => {
                folded.fresh.push(key);
                Previous::None
            }
            Some((key, None)) => {
                folded.ended.push(key);
                folded.ended_as.push(as_old);
                Previous::Stored(folded.ended.len() as u32 - 1)
            }
        };
        if operation == Operation::Delete {
            folded.deleted.push(previous);
        } else {
            folded.previous[row] = previous;
            below.push(top.insert(new[row], row as u32));
        }
    }
    folded
}

#[cfg(test)]
mod tests {
    use super::{Operation::*, *};

    fn keys(values: &[u64]) -> Vec<Key> {
        values.iter().map(|&high| Key { high, low: 0 }).collect()
    }

    #[test]
    fn a_chain_of_key_changes_ends_one_stored_row_and_leaves_one() {
        let folded = fold(&[Update, Replace, Replace], &keys(&[1, 2, 3]), &keys(&[1, 2]), false);
        assert_eq!(folded.survives, [false, false, true]);
        assert_eq!(folded.previous, [Previous::Stored(0), Previous::New(0), Previous::New(1)]);
        assert_eq!(folded.ended, keys(&[1]));
    }

    #[test]
    fn equal_rows_are_counted() {
        let operations = [Insert, Insert, Delete, Delete, Delete, Insert];
        let folded = fold(&operations, &keys(&[7, 7, 7]), &keys(&[7, 7, 7]), false);
        assert_eq!((folded.survives, folded.ended), (vec![false, false, true], keys(&[7])));
    }
}
