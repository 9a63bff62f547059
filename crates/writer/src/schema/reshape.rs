//! Pairs a table's old columns with its new ones, and decides what becomes of each one's values.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waldelta_model::{Column, ColumnType, Origin, Role, TableSchema};

use super::stored::push_dropped;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::Snapshot;
use crate::rows::arrow_type;

type Hash = Box<dyn Fn(&[u8]) -> [u8; 64] + Send + Sync>;

/// What a rebuild must know of the new options and types in order to keep a table's rows.
#[derive(Default)]
pub struct Reshaping {
    /// The source's columns that the target is not to have.
    pub left_out: Vec<(Origin, String)>,
    /// Masks the text of a value.
    pub hash: Option<Hash>,
    /// Whether the options hide any column. Values that were rescued for no column are then
    /// discarded, since they may be a hidden column's.
    pub hides_any: bool,
    /// Whether `columns` is new. It cannot name dropped columns, so they go.
    pub is_newly_listed: bool,
    /// By the source's name, each column's type without `types` or a mask.
    pub own_types: BTreeMap<String, ColumnType>,
    /// The source's names of columns whose new type gives old values another text, or other values.
    pub converted: BTreeSet<String>,
}

/// What happens to an old column's values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Conversion {
    None,
    Cast,
    Hash,
    Blank,
}

/// How a rebuild turns a table's retained rows into rows of its new schema.
pub(crate) struct ReshapePlan {
    pub(super) old: Vec<Column>,
    /// The new schema, with the dropped columns.
    pub(crate) schema: Arc<TableSchema>,
    /// For each new column, the old one that it continues.
    pub(super) sources: Vec<Option<(usize, Conversion)>>,
    /// The positions of the source's columns that this plan leaves other than the source has them.
    pub(crate) reformed: Vec<usize>,
    pub(super) reshaping: Reshaping,
    pub(super) keeps_files: bool,
}

/// The forms that older rows will have of a column once it has gone from `old` to `new`, other than the
/// form of new rows. `forms` are those that they had before.
fn earlier_forms(
    mut forms: BTreeSet<String>,
    [old, new]: [&Column; 2],
    reshaping: &Reshaping,
) -> BTreeSet<String> {
    let own_type = reshaping.own_types.get(&new.source_name);
    forms.extend((old.role == Role::Dropped).then(|| Column::ABSENT.into()));
    forms.extend(
        reshaping.converted.contains(&new.source_name).then(|| Column::OTHER_VALUES.into()),
    );
    let is_exact = |own: &ColumnType| match own {
        ColumnType::Array { delimiter, .. } if *delimiter != b',' => false,
        _ => {
            !matches!(own.scalar(), ColumnType::Money { .. })
                && (arrow_type(own) == arrow_type(&old.column_type)
                    || old.column_type == ColumnType::String)
        }
    };
    match (old.mask.as_deref(), new.mask.as_deref()) {
        (_, Some("null")) => forms.clear(),
        (Some("null"), _) => _ = forms.insert(Column::ABSENT.into()),
        (None, Some(_)) if !own_type.is_none_or(is_exact) => {
            _ = forms.insert(Column::OTHER_TEXT.into())
        }
        (hash, _) => forms.extend(hash.map(Into::into)),
    }
    forms.retain(|form| Some(form) != new.mask.as_ref());
    forms
}

/// For each of `new`, its position in `old`: by origin, and else by name.
fn pair(old: &[Column], new: &[Column]) -> Vec<Option<usize>> {
    let by_origin =
        |new: &Column| old.iter().position(|old| old.origin.is_some() && old.origin == new.origin);
    let mut sources: Vec<_> = new.iter().map(by_origin).collect();
    for (position, new) in new.iter().enumerate() {
        let is_namesake = |old: &Column| {
            old.source_name == new.source_name
                && (old.role == Role::Added) == (new.role == Role::Added)
        };
        let by_name = (0..old.len()).find(|&n| is_namesake(&old[n]) && !sources.contains(&Some(n)));
        sources[position] = sources[position].or(by_name);
    }
    sources
}

impl ReshapePlan {
    /// One that only renames, casts, adds and drops columns.
    pub(super) fn without_masks(
        old: Vec<Column>,
        schema: Arc<TableSchema>,
        sources: Vec<Option<(usize, Conversion)>>,
    ) -> Self {
        let (reformed, reshaping) = Default::default();
        Self { old, schema, sources, reformed, reshaping, keeps_files: false }
    }

    /// Origins from before a gap mean nothing: the source may be another cluster now.
    pub(crate) fn new(
        destination: &Destination,
        snapshot: &Snapshot,
        wanted: &TableSchema,
        reshaping: Reshaping,
    ) -> Result<Self, WriterError> {
        let (before, origins_hold) = (
            &snapshot.definition,
            snapshot.properties.epoch == Some(destination.owner.lineage.epoch),
        );
        let mut old = before.own_columns()?;
        old.iter_mut().for_each(|column| column.origin = column.origin.filter(|_| origins_hold));
        let left_out = reshaping.left_out.iter().map(|(origin, name)| Column {
            origin: Some(*origin),
            ..Column::new(name, ColumnType::String)
        });
        let mut sources =
            pair(&old, &Vec::from_iter(wanted.columns.iter().cloned().chain(left_out)));
        let (mut schema, hidden) = (wanted.clone(), sources.split_off(wanted.columns.len()));
        for (position, column) in old.iter().enumerate() {
            if column.role != Role::Added
                && !reshaping.is_newly_listed
                && !sources.contains(&Some(position))
                && !hidden.contains(&Some(position))
            {
                let mut dropped = Column { role: Role::Dropped, ..column.clone() };
                // What hides a name hides every column that has had it.
                if reshaping.left_out.iter().any(|(_, name)| dropped.stands_for(name)) {
                    continue;
                }
                let namesakes = wanted
                    .source_columns()
                    .iter()
                    .filter(|new| dropped.stands_for(&new.source_name));
                match namesakes.filter_map(|new| new.mask.clone()).next_back() {
                    Some(mask) if mask == "null" => dropped.mask = Some(mask),
                    Some(hash) if dropped.mask.is_none() => {
                        (dropped.mask, dropped.column_type) = (Some(hash), ColumnType::String)
                    }
                    _ => {}
                }
                push_dropped(&mut schema, dropped);
                sources.push(Some(position));
            }
        }

        let partitions = &before.metadata.partition_columns;
        let conversion = |(source, new): (Option<usize>, &Column)| {
            let old = &old[source?];
            let is_alike = arrow_type(&old.column_type) == arrow_type(&new.column_type)
                && partitions.contains(&old.name)
                    == schema.layout.partition_by.iter().any(|p| p.name == new.name);
            // A hash under an earlier key cannot be made anew, and hides as well as before.
            let conversion = match new.mask.as_deref() {
                Some("null") if old.mask != new.mask => Conversion::Blank,
                Some(_) if old.mask.is_none() => Conversion::Hash,
                _ if is_alike => Conversion::None,
                _ => Conversion::Cast,
            };
            Some((source?, conversion))
        };
        let sources: Vec<_> = sources.into_iter().zip(&schema.columns).map(conversion).collect();
        let mut reformed = Vec::new();
        for (position, (new, source)) in schema.columns.iter_mut().zip(&sources).enumerate() {
            if new.role != Role::Source {
                continue;
            }
            let source = source.map(|(source, _)| &old[source]);
            let stays = source.is_some_and(|old| {
                earlier_forms(BTreeSet::new(), [old, new], &reshaping).is_empty()
            });
            reformed.extend((!stays).then_some(position));
            new.earlier_forms = match source {
                Some(old) => earlier_forms(old.earlier_forms.clone(), [old, new], &reshaping),
                None => [Column::ABSENT.into()].into(),
            };
            // Only the backlog can bring old rows then, and those get the new masks.
            if snapshot.files.is_empty() {
                new.earlier_forms
                    .retain(|form| [Column::ABSENT, Column::OTHER_VALUES].contains(&&**form));
            }
        }
        let stays = |(position, column): (usize, &Column)| {
            let mut continued = sources.iter().zip(&schema.columns);
            continued.any(|(source, new)| {
                *source == Some((position, Conversion::None)) && new.name == column.name
            })
        };
        let keeps_files = old.iter().enumerate().all(stays)
            && partitions.iter().eq(schema.layout.partition_by.iter().map(|p| &p.name))
            && !(reshaping.hides_any && before.has_rescued())
            && (before.is_copy_on_write() || !schema.layout.copy_on_write);
        Ok(Self { old, schema: schema.into(), sources, reformed, reshaping, keeps_files })
    }
}
