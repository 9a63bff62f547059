//! The names that an expression can use.

use super::Relation;
use crate::error::{Error, Result};
use crate::values::{Id, Scalar};

#[derive(Clone)]
pub(super) struct Name {
    /// The table's alias, or all parts of its name. Empty for a column that `USING` has merged.
    pub(super) table: Vec<String>,
    pub(super) name: String,
    pub(super) value: Scalar,
    pub(super) is_in_star: bool,
    /// Set once `USING` has merged it, after which only its qualified name finds it.
    pub(super) is_merged: bool,
    /// The columns of its table's primary key. Grouping by those allows this one too.
    pub(super) key: Vec<Id>,
    /// Whether its table has columns in Postgres that the lake lacks.
    pub(super) is_of_partial_table: bool,
}

impl Name {
    pub(super) fn new(table: &[String], name: String, value: Scalar) -> Self {
        Self {
            table: table.into(),
            name,
            value,
            is_in_star: true,
            is_merged: false,
            key: Vec::new(),
            is_of_partial_table: false,
        }
    }

    pub(super) fn is_under(&self, qualifier: &[String]) -> bool {
        if qualifier.is_empty() { !self.is_merged } else { self.table.ends_with(qualifier) }
    }
}

#[derive(Default)]
pub(super) struct Scope<'a> {
    pub(super) names: Vec<Name>,
    /// Common table expressions.
    pub(super) tables: Vec<(String, Relation)>,
    pub(super) outer: Option<&'a Scope<'a>>,
}

impl<'a> Scope<'a> {
    pub(super) fn inside(outer: &'a Scope<'a>, names: Vec<Name>) -> Self {
        Self { names, tables: Vec::new(), outer: Some(outer) }
    }

    fn levels(&self) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    pub(super) fn table(&self, name: &str) -> Option<&Relation> {
        let found =
            self.levels().flat_map(|scope| scope.tables.iter().rev()).find(|(own, _)| own == name);
        found.map(|(_, relation)| relation)
    }

    pub(super) fn column(&self, parts: &[String]) -> Result<Scalar> {
        let (qualifier, name) = (&parts[..parts.len() - 1], &parts[parts.len() - 1]);
        let mut may_be_shadowed = false;
        for scope in self.levels() {
            let mut of_table = scope.names.iter().filter(|it| it.is_under(qualifier)).peekable();
            let has_table = of_table.peek().is_some();
            match Vec::from_iter(of_table.filter(|it| it.name == *name))[..] {
                [_] if may_be_shadowed => {
                    return Err(Error::sql(format!(
                        "{name:?} could be a column of the subquery's table that is not in the lake. If \
                         you mean that of the outer query, put its table's name before it"
                    )));
                }
                [one] => return Ok(one.value.clone()),
                [] if qualifier.is_empty() => {
                    may_be_shadowed |= scope.names.iter().any(|it| it.is_of_partial_table);
                }
                [] if !has_table => {}
                [] => break,
                _ => {
                    return Err(Error::sql(format!(
                        "column {name:?} is ambiguous. Put its table's name before it"
                    )));
                }
            }
        }
        let other_case =
            self.names.iter().find(|it| it.name.eq_ignore_ascii_case(name) && it.name != *name);
        let hint = other_case
            .map(|it| format!(". Write {:?}, in double quotes", it.name))
            .unwrap_or_default();
        Err(Error::sql(format!("column {:?} does not exist{hint}", parts.join("."))))
    }
}
