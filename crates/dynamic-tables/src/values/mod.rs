//! This module is Postgres's types as Arrow arrays, and expressions over them.
//!
//! Every value is computed here, by Postgres's rules. DataFusion joins, groups and sorts the arrays,
//! and sees each expression as one opaque function. So a full and an incremental refresh cannot
//! disagree on what an expression means.

pub(crate) mod calendar;
pub(crate) mod cast;
mod cell;
pub(crate) mod decimal;
mod evaluate;
mod interval;
pub(crate) mod json;
mod scalar;
mod types;

pub(crate) use self::cell::{Cell, build_array};
pub(crate) use self::evaluate::{Batch, Value};
pub(crate) use self::interval::Interval;
pub(crate) use self::scalar::{Comparison, ID_MARK, Id, Op, Scalar, Var};
pub(crate) use self::types::{Form, Numeric, Type};
