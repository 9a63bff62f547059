//! This module works out how a stage's rows change, from how its inputs' rows changed.
//!
//! Every row carries a *tag*, which says whether it is in the old version, the new one, or both. Two
//! questions are asked of an operator: its *changes*, which are the rows in only one version, and a
//! *lookup* of the rows with some keys. A pair in a join has the versions that both its rows have. So no
//! expression is ever computed for a pair of an old and a new row, which never existed.

mod accumulate;
mod evaluator;
mod join;
mod methods;
mod probe;
mod rows;
mod tables;
mod time;

pub(crate) use self::methods::{Work, changes_of, warm};
pub(crate) use self::rows::{NEW, OLD};
pub(crate) use self::tables::Budget;
