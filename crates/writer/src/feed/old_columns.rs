//! The columns in which a commit's old rows go into the change feed.
//!
//! Readers match the columns of change files by name, whichever version wrote them. So a sum over the
//! feed equals the table only if each old row takes back, under each name, exactly what it once brought
//! under that name. After a rename, the old rows therefore keep the old name, and only the new rows
//! have the new one. That also holds if the old name comes back later.

use std::collections::BTreeMap;

use waldelta_model::{Column, ColumnType, Partitioning, RowKey, TableLayout, TableSchema};

use crate::log::Departed;
use crate::rows::arrow_type;

/// The table as it was last committed.
pub(crate) struct Before {
    /// With the derived partition columns, and without `_rescued`.
    pub(crate) columns: Vec<Column>,
    pub(crate) partition_columns: Vec<String>,
    pub(crate) departed: Departed,
}

/// For a rebuild under options that hide columns: by each old column's name in the source, whether they
/// hide it now, under whatever name. A column that is not listed may be hidden.
pub(crate) type NowHidden = BTreeMap<String, bool>;

/// Why no records can take a consumer from one version to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Interruption {
    #[error("the change feed was off")]
    WasOff,
    #[error("its partition columns changed")]
    Repartitioned,
    #[error("a column of its key is new or renamed")]
    NewKey,
    #[error("a column is newly hidden, and its name is still in use")]
    NewMask,
    #[error("a column is back whose old values were left out of the change feed")]
    ColumnIsBack,
    #[error("a column has a type that cannot hold all values of the one that its name had")]
    LossyType,
    #[error("its old rows cannot be read")]
    Unreadable,
}

pub(crate) struct OldColumns {
    /// As the old files have them.
    pub(crate) stored: Vec<Column>,
    /// The same columns in the types that their names have now, laid out as the table now is.
    pub(crate) shown: TableSchema,
    /// The names of the columns that left the table to be hidden, and that the old rows therefore lack.
    pub(crate) withheld: Vec<String>,
}

/// Whether every value of `old` is the same value, and no other's, after a reader has cast it to `new`.
fn widens(old: &ColumnType, new: &ColumnType) -> bool {
    use ColumnType::*;
    // The digits before and after the decimal point.
    let digits = |column_type: &ColumnType| match *column_type {
        Short => Some((5, 0)),
        Integer => Some((10, 0)),
        Long => Some((19, 0)),
        Money { scale } => Some((19u8.saturating_sub(scale), scale)),
        Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
        _ => None,
    };
    match (old, new) {
        _ if arrow_type(old) == arrow_type(new) => true,
        (Array { element: old, .. }, Array { element: new, .. }) => widens(old, new),
        (Array { .. } | Struct(_) | Binary, _) => false,
        (_, String | NonEmptyString) => true,
        (Short, Integer | Long) | (Integer, Long) | (Short | Integer | Float, Double) => true,
        (_, Decimal { .. } | Money { .. }) => {
            digits(old).zip(digits(new)).is_some_and(|(old, new)| old.0 <= new.0 && old.1 <= new.1)
        }
        _ => false,
    }
}

/// Whether `old` has text that `new` is there to hide.
fn hides_more(old: &Column, new: &Column) -> bool {
    match (old.mask.as_deref(), new.mask.as_deref()) {
        (None, Some(_)) => true,
        (Some(old), Some("null")) => old != "null",
        _ => false,
    }
}

impl Before {
    /// The columns that have left, once the table has the columns of `now`.
    ///
    /// It refuses what a consumer that lags behind would misread, whatever rows the table has: such a
    /// consumer reads earlier change files under the newest columns, types and partitions.
    pub(crate) fn follow(
        &self,
        now: &TableSchema,
        withheld: &[String],
    ) -> Result<Departed, Interruption> {
        if !self.partition_columns.iter().eq(now.layout.partition_by.iter().map(|p| &p.name)) {
            return Err(Interruption::Repartitioned);
        }
        // Some readers ignore the letter case of names.
        let mut departed = self.departed.clone();
        for old in &self.columns {
            let column_type = (!withheld.contains(&old.name)).then(|| old.column_type.clone());
            departed.insert(old.name.to_lowercase(), column_type);
        }
        for new in now.columns.iter().cloned().chain(now.derived_columns()) {
            match departed.remove(&new.name.to_lowercase()) {
                Some(None) => return Err(Interruption::ColumnIsBack),
                Some(Some(old)) if !widens(&old, &new.column_type) => {
                    return Err(Interruption::LossyType);
                }
                _ => {}
            }
        }
        Ok(departed)
    }

    /// Text that the options hide now is not written again.
    pub(crate) fn old_columns(
        &self,
        now: &TableSchema,
        hidden: Option<&NowHidden>,
    ) -> Result<OldColumns, Interruption> {
        let derived = Vec::from_iter(now.derived_columns().map(|column| column.name));
        let (mut stored, mut columns, mut withheld) = (Vec::new(), Vec::new(), Vec::new());
        for old in self.columns.iter().filter(|old| !derived.contains(&old.name)) {
            let hidden = hidden.filter(|_| old.mask.is_none());
            let is_hidden =
                hidden.map_or(Some(false), |hidden| hidden.get(&old.source_name).copied());
            let shown = match now.columns.iter().find(|new| new.name == old.name) {
                Some(new) if hides_more(old, new) || is_hidden == Some(true) => {
                    return Err(Interruption::NewMask);
                }
                Some(new) => new,
                None if is_hidden == Some(false) => old,
                None => {
                    withheld.push(old.name.clone());
                    continue;
                }
            };
            stored.push(old.clone());
            columns.push(shown.clone());
        }
        let place = |new: usize| columns.iter().position(|old| old.name == now.columns[new].name);
        let key = match &now.key {
            RowKey::Unique(key) => {
                let places: Option<_> = key.iter().map(|&column| place(column)).collect();
                RowKey::Unique(places.ok_or(Interruption::NewKey)?)
            }
            RowKey::WholeRow => RowKey::WholeRow,
        };
        let moved = |p: &Partitioning| Some(Partitioning { column: place(p.column)?, ..p.clone() });
        let partition_by: Option<_> = now.layout.partition_by.iter().map(moved).collect();
        let partition_by = partition_by.ok_or(Interruption::Repartitioned)?;
        let layout = TableLayout { partition_by, ..TableLayout::default() };
        let shown = TableSchema { columns, key, layout, mode: now.mode, window: None };
        Ok(OldColumns { stored, shown, withheld })
    }
}

#[cfg(test)]
mod tests {
    use waldelta_model::Mode;

    use super::*;

    /// Each is a name, or `name=mask`.
    fn columns(list: &str) -> Vec<Column> {
        let column = |word: &str| {
            let (name, mask) = word.split_once('=').map_or((word, None), |(n, m)| (n, Some(m)));
            Column { mask: mask.map(Into::into), ..Column::new(name, ColumnType::Long) }
        };
        list.split(' ').map(column).collect()
    }

    /// The old rows' columns, and after a `/` those that are withheld. The first new column is the key.
    /// The options hide what was `secret`, show what was `id` or `a`, and may hide any other.
    fn plan(old: &str, new: &str) -> Result<String, Interruption> {
        let departed = [("gone".into(), None), ("text".into(), Some(ColumnType::String))].into();
        let before = Before { columns: columns(old), partition_columns: Vec::new(), departed };
        let (key, layout) = (RowKey::Unique(vec![0]), TableLayout::default());
        let now =
            TableSchema { columns: columns(new), key, layout, mode: Mode::Mirror, window: None };
        let hidden = [("id".into(), false), ("a".into(), false), ("secret".into(), true)].into();
        let OldColumns { shown, withheld, .. } = before.old_columns(&now, Some(&hidden))?;
        before.follow(&now, &withheld)?;
        let names = Vec::from_iter(shown.columns.into_iter().map(|column| column.name));
        Ok(format!("{} / {}", names.join(" "), withheld.join(" ")))
    }

    #[test]
    fn old_rows_keep_their_names_or_the_feed_is_interrupted() {
        let cases = [
            ("id a", "id b", Ok("id a / ")),
            ("id a", "id A", Ok("id a / ")),
            ("id secret other", "id", Ok("id / secret other")),
            ("id other", "id other", Ok("id other / ")),
            ("id secret=hash", "id", Ok("id secret / ")),
            ("id=hash1 a=null", "id=hash2 a=hash2", Ok("id a / ")),
            ("id a", "id a=hash", Err(Interruption::NewMask)),
            ("id a=hash", "id a=null", Err(Interruption::NewMask)),
            ("id secret", "id moved=hash secret", Err(Interruption::NewMask)),
            ("id a", "key a", Err(Interruption::NewKey)),
            ("id", "id Gone", Err(Interruption::ColumnIsBack)),
            ("id other", "id Other", Err(Interruption::ColumnIsBack)),
            ("id", "id text", Err(Interruption::LossyType)),
        ];
        for (old, new, expected) in cases {
            assert_eq!(plan(old, new), expected.map(String::from), "{old} to {new}");
        }
    }

    #[test]
    fn a_type_widens_only_if_it_keeps_every_value() {
        use ColumnType::*;
        let decimal = |precision, scale| Decimal { precision, scale };
        let wider = [
            (Integer, Long),
            (Integer, decimal(12, 2)),
            (decimal(12, 2), decimal(20, 4)),
            (Date, String),
        ];
        let others = [
            (Long, Double),
            (Long, decimal(12, 2)),
            (decimal(12, 2), decimal(12, 3)),
            (Binary, String),
        ];
        assert!(wider.iter().all(|(old, new)| widens(old, new) && !widens(new, old)));
        assert!(!others.iter().any(|(old, new)| widens(old, new)));
    }
}
