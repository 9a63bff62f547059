//! From a relation's tuples to its target's columns.

use foldhash::HashMap;
use waldelta_model::{Cell, ColumnDef, Lsn, Mode, RowKey, SOURCE_ATTNUM, TableDef};
use waldelta_state::Earlier;
use waldelta_wal_reader::Table;
use waldelta_wal_reader::pgoutput::Relation;

use super::alignment::Alignment;
use crate::fingerprint::column;
use crate::spool::Commit;

/// Where one of the target's columns has its value from.
enum Source {
    Sent(usize),
    /// Every row has this text. The flag says whether the column is part of the key.
    Constant(Vec<u8>, bool),
    Null,
}

/// What a new row must have at one place, or else the catalog has to be read again.
enum Check {
    /// One of an enum's labels. One that has a transaction id may have been another's name before that.
    Label(HashMap<Vec<u8>, Option<u32>>),
    /// This text or NULL, in the transactions that end at or before the LSN.
    Equal(Option<Vec<u8>>, Lsn),
}

/// What a layout is made from.
pub(crate) struct Sighting<'a> {
    pub(crate) relation: &'a Relation,
    pub(crate) alignment: &'a Alignment,
    /// As the catalog last showed it.
    pub(crate) table: &'a Table,
    /// Set if the message may be from before the last change of columns.
    pub(crate) earlier: Option<&'a Earlier>,
    /// The relation's `_source`, if it has left the table.
    pub(crate) label: Option<&'a str>,
}

/// How one relation's tuples fit a target.
pub(crate) struct Layout {
    pub(crate) width: usize,
    /// If so, the mark on an old tuple tells the root's identity and not what was sent.
    pub(crate) via_root: bool,
    /// None if the tuple has the target's first columns in their order, and the others are NULL.
    sources: Option<Vec<Source>>,
    checks: Vec<(usize, Check)>,
}

impl Sighting<'_> {
    fn place(&self, attnum: i16) -> Option<usize> {
        self.alignment.iter().position(|sent| *sent == Some(attnum))
    }

    /// What the relation's rows have that are older than the column. None if that is not known.
    fn missing(&self, column: &ColumnDef) -> Option<Option<Vec<u8>>> {
        let (table, oid) = (self.table, self.relation.oid);
        let of =
            |leaf| table.missing.get(&(leaf, column.attnum)).map(|text| text.clone().into_bytes());
        if table.via_root {
            let leaves = table.definition.partitions().iter().filter(|it| it.relfilenode != 0);
            let mut all = leaves.map(|leaf| of(leaf.oid));
            let first = all.next().flatten();
            return all.all(|other| other == first).then_some(first);
        }
        match column.attnum {
            SOURCE_ATTNUM => of(oid).or(self.label.map(Into::into)).map(Some),
            _ => Some(of(oid)).filter(|own| own.is_some() || !column.has_missing),
        }
    }

    /// Whether the message's changes say which row they are of.
    fn identifies(&self) -> bool {
        let (now, relation) = (&self.table.definition, self.relation);
        let sent =
            relation.columns.iter().zip(self.alignment).filter(|(column, _)| column.in_identity);
        let mut identity = Vec::from_iter(sent.map(|(_, attnum)| *attnum));
        identity.sort_unstable();
        match &now.key {
            // The root's message has the root's identity, but the leaves' decide what is sent.
            _ if self.table.via_root => true,
            // Under FULL, only a constraint that has lasted shows that the key was unique.
            RowKey::Unique(_) if relation.identity_is_full => {
                now.key_constraint.is_some()
                    && self
                        .earlier
                        .is_none_or(|it| it.definition.key_constraint == now.key_constraint)
            }
            RowKey::Unique(key) => {
                let key = key.iter().map(|&position| now.columns[position].attnum);
                identity.into_iter().eq(key.filter(|&attnum| attnum != SOURCE_ATTNUM).map(Some))
            }
            RowKey::WholeRow => relation.identity_is_full,
        }
    }

    fn labels(&self, now: &ColumnDef) -> Option<Check> {
        let labels = now.labels.as_ref()?;
        let before = self.earlier.map(|earlier| {
            column(&earlier.definition, now.attnum)
                .and_then(|it| it.labels.as_deref())
                .unwrap_or_default()
        });
        // One new label may have been used, renamed, and its name given to the next.
        let before = before.filter(|before| labels.len() > before.len() + 1);
        let labels = labels.iter().map(|it| {
            (
                it.label.clone().into_bytes(),
                before.filter(|before| !before.contains(it)).map(|_| it.xmin),
            )
        });
        Some(Check::Label(labels.collect()))
    }

    fn checks(&self, target: &TableDef) -> Option<Vec<(usize, Check)>> {
        let mut checks = Vec::new();
        for now in &self.table.definition.columns {
            let Some(place) = self.place(now.attnum) else { continue };
            checks.extend(self.labels(now).map(|check| (place, check)));
            let is_new = |earlier: &&Earlier| column(&earlier.definition, now.attnum).is_none();
            if column(target, now.attnum).is_none() {
                checks.push((place, Check::Equal(self.missing(now)?, Lsn(u64::MAX))));
            } else if let Some(earlier) =
                self.earlier.filter(is_new).filter(|_| !now.inner_types.is_empty())
            {
                // Its type may have been altered since the row was written.
                checks.push((place, Check::Equal(None, earlier.until)));
            }
        }
        Some(checks)
    }
}

impl Layout {
    /// `target` has the table's present columns, or earlier ones that a migration is about to replace.
    /// `dropped` are the attribute numbers of the dropped columns that follow those. None if a change under
    /// this message cannot be applied exactly.
    pub(crate) fn new(
        seen: &Sighting<'_>,
        target: &TableDef,
        dropped: &[i16],
        mode: Mode,
    ) -> Option<Layout> {
        let is_lost = mode.retains() && seen.alignment.contains(&None);
        // Rows without a key may have differed only in a column that is gone.
        let is_gone =
            |attnum: &i16| column(target, *attnum).is_none() && *attnum <= target.last_attnum;
        let is_vague = mode.closing_column().is_some()
            && target.key == RowKey::WholeRow
            && seen.alignment.iter().flatten().any(is_gone);
        if is_lost || is_vague || mode != Mode::Append && !seen.identifies() {
            return None;
        }
        let source = |(position, own): (usize, &ColumnDef)| {
            let now = column(&seen.table.definition, own.attnum)?;
            Some(match seen.place(own.attnum) {
                Some(place) => Source::Sent(place),
                None => seen.missing(now)?.map_or(Source::Null, |text| {
                    Source::Constant(text, super::is_key(target, position))
                }),
            })
        };
        let mut sources: Vec<_> =
            target.columns.iter().enumerate().map(source).collect::<Option<_>>()?;
        sources.extend(
            dropped.iter().map(|&attnum| seen.place(attnum).map_or(Source::Null, Source::Sent)),
        );
        let width = seen.alignment.len();
        let is_plain = |(position, source): (usize, &Source)| match source {
            Source::Sent(place) => *place == position,
            Source::Null => position >= width,
            Source::Constant(..) => false,
        };
        let is_plain = width <= sources.len() && sources.iter().enumerate().all(is_plain);
        let (via_root, checks) = (seen.table.via_root, seen.checks(target)?);
        Some(Layout { width, via_root, sources: (!is_plain).then_some(sources), checks })
    }

    /// False if the new tuple has a label that the catalog did not show, or a value that the target cannot take.
    pub(crate) fn admits(&self, tuple: &[Cell<'_>], commit: Commit) -> bool {
        self.checks.iter().all(|(place, check)| match (tuple.get(*place), check) {
            (None | Some(Cell::Unchanged), _) | (Some(Cell::Null), Check::Label(_)) => true,
            (Some(Cell::Text(label)), Check::Label(known)) => {
                known.get(*label).is_some_and(|since| {
                    since.is_none_or(|xid| commit.xid.wrapping_sub(xid) as i32 > 0)
                })
            }
            (Some(cell), Check::Equal(text, until)) => {
                *cell == text.as_deref().map_or(Cell::Null, Cell::Text)
                    || !until.includes_commit_at(commit.start)
            }
        })
    }

    /// Whether a tuple's cells are in the target's order as they come.
    pub(crate) fn is_plain(&self) -> bool {
        self.sources.is_none()
    }

    /// For a layout that is not plain: a tuple's cells in the target's order. One that is not whole has only the key.
    pub(crate) fn arrange<'a>(&'a self, tuple: &[Cell<'a>], is_whole: bool) -> Vec<Cell<'a>> {
        let cell = |source: &'a Source| match source {
            Source::Sent(place) => tuple[*place],
            Source::Constant(text, is_key) if is_whole || *is_key => Cell::Text(text),
            _ => Cell::Null,
        };
        self.sources
            .as_deref()
            .filter(|_| !tuple.is_empty())
            .unwrap_or_default()
            .iter()
            .map(cell)
            .collect()
    }
}
