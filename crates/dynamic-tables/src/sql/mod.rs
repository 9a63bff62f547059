//! This module turns a SELECT into operators, with Postgres's rules for names and types. It is pure.
//!
//! DataFusion has a planner for SQL too, but its types, casts and functions differ from Postgres's in ways
//! that change answers without an error. So the query is bound here, and what is not known here is refused.

mod aggregates;
mod calls;
mod dialect;
mod expression;
mod from;
mod grouping;
mod literals;
mod parse;
mod positions;
mod query;
mod scope;
mod select;
mod set_operations;
mod statistics;
mod subqueries;
mod windows;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use waldelta_model::Target;

use sqlparser::tokenizer::Location;

pub(crate) use self::parse::{Reference, Statement};
use self::scope::Scope;
use crate::error::{Error, Result};
use crate::plan::{Ids, Rel, SortKey};
use crate::values::{Scalar, Type, Var};

const DEEPEST: usize = 200;
const MOST_COLUMNS: u32 = 100_000;
const MOST_OPERATORS: usize = 2000;

/// What SQL sees of a Delta table.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Table {
    pub(crate) target: Target,
    pub(crate) columns: Vec<TableColumn>,
    /// Whether its source has columns that the lake lacks.
    pub(crate) is_partial: bool,
    pub(crate) descendants: Descendants,
}

/// Whether the lake's table has the rows of the partitions or inheriting tables of its source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Descendants {
    None,
    Included,
    LeftOut,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TableColumn {
    pub(crate) name: String,
    pub(crate) stored_name: String,
    pub(crate) ty: Type,
    /// Set for a `numeric` that the lake has as text. Its scale is the binder's `free_scale`.
    pub(crate) has_free_scale: bool,
    pub(crate) is_in_star: bool,
    pub(crate) is_in_key: bool,
}

/// Rows, and the values that a query shows of them.
#[derive(Clone)]
pub(crate) struct Relation {
    pub(crate) rel: Rel,
    /// A value is a column or a constant. A quoted literal still has no type.
    outputs: Vec<(String, Scalar)>,
    pub(crate) order: Vec<SortKey>,
}

type Outputs = Vec<(String, Var)>;

impl Relation {
    /// A part of the SQL is copied for each use. Each copy of a volatile call would give other values.
    fn refuse_repeated_volatile_calls(&self) -> Result<()> {
        let inner = self.rel.all().into_iter().flat_map(Rel::scalars);
        let all = inner.chain(self.outputs.iter().map(|(_, value)| value));
        let mut seen = HashSet::new();
        if all.flat_map(Scalar::volatile_calls).all(|call| seen.insert(call)) {
            return Ok(());
        }
        Err(Error::sql(
            "the result of a volatile function, such as random(), is used in several places. Compute it \
             in a dynamic table of its own",
        ))
    }

    /// Gives each output a new column, and drops all other columns but those of the order.
    pub(crate) fn settle(self, ids: &Ids) -> Result<(Rel, Outputs, Vec<SortKey>)> {
        let (mut items, mut columns, mut order) = (Vec::new(), Vec::new(), Vec::new());
        for (name, value) in self.outputs {
            let item =
                ids.item(if value.ty == Type::Unknown { value.cast(&Type::Text)? } else { value });
            columns.push((name, item.0.clone()));
            items.push(item);
        }
        for key in self.order {
            let item = ids.item(key.var.scalar());
            order.push(SortKey { var: item.0.clone(), ..key });
            items.push(item);
        }
        Ok((self.rel.project(items), columns, order))
    }
}

pub(crate) struct Binder<'a> {
    tables: &'a dyn Fn(&[String]) -> Option<Table>,
    ids: &'a Ids,
    /// The decimal places of a `numeric` whose type does not say how many it has.
    free_scale: u8,
    depth: Cell<usize>,
    /// How many recursive queries there have been.
    recursions: Cell<usize>,
    /// Where the names start that follow `ONLY`.
    only: RefCell<Vec<Location>>,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(
        tables: &'a dyn Fn(&[String]) -> Option<Table>,
        ids: &'a Ids,
        free_scale: u8,
    ) -> Self {
        let (depth, recursions, only) = Default::default();
        Self { tables, ids, free_scale, depth, recursions, only }
    }

    pub(crate) fn bind(&self, statement: &Statement) -> Result<Relation> {
        self.only.replace(statement.only.clone());
        let relation = query::bind(self, &statement.query, &Scope::default())?;
        relation.refuse_repeated_volatile_calls()?;
        Ok(relation)
    }

    /// Runs one level of the recursion, within the limits.
    fn nested<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.depth.get() >= DEEPEST {
            return Err(Error::sql(format!("the SQL is nested more than {DEEPEST} deep")));
        }
        if self.ids.count() > MOST_COLUMNS {
            return Err(Error::sql(format!("the SQL needs more than {MOST_COLUMNS} columns")));
        }
        self.depth.update(|depth| depth + 1);
        let result = work();
        self.depth.update(|depth| depth - 1);
        result
    }

    fn within_size(rel: Rel) -> Result<Rel> {
        match rel.all().len() > MOST_OPERATORS {
            true => Err(Error::sql(format!(
                "the SQL needs more than {MOST_OPERATORS} operators. Split it into several dynamic tables"
            ))),
            false => Ok(rel),
        }
    }
}

fn unsupported<T>(what: &str) -> Result<T> {
    Err(Error::sql(format!("{what} is not supported")))
}
