//! The operators. Only a filter, a projection and a join have expressions. All others name columns.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::logical_expr::WindowFrame;
use waldelta_model::Target;

use crate::values::{Cell, Comparison, Op, Scalar, Type, Var};

/// Gives out column ids.
#[derive(Default)]
pub(crate) struct Ids(AtomicU32);

impl Ids {
    pub(crate) fn var(&self, ty: Type) -> Var {
        Var { id: self.0.fetch_add(1, Relaxed), ty }
    }

    /// The item of a projection that gives a value a new column.
    pub(crate) fn item(&self, value: Scalar) -> (Var, Scalar) {
        (self.var(value.ty.clone()), value)
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

/// A Delta table that a query reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Input {
    Table(Target),
    /// A hidden table of the same dynamic table, by its stage's name.
    State(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Scan {
    pub(crate) input: Input,
    /// By their names in Delta.
    pub(crate) columns: Vec<(String, Var)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JoinKind {
    Inner,
    Left,
    Full,
    Semi,
    Anti,
    /// Each left row, with a column that says whether it has a partner.
    Mark(Var),
}

#[derive(Clone, Debug)]
pub(crate) struct Join {
    pub(crate) kind: JoinKind,
    pub(crate) left: Box<Rel>,
    pub(crate) right: Box<Rel>,
    pub(crate) on: Vec<Scalar>,
}

/// A join's conditions, split into what a hash table can do and the rest.
#[derive(Default)]
pub(crate) struct JoinKeys {
    pub(crate) left: Vec<Scalar>,
    pub(crate) right: Vec<Scalar>,
    pub(crate) nulls_match: bool,
    pub(crate) rest: Vec<Scalar>,
}

impl Scalar {
    /// The sides of an equality, if one uses only `these` and the other only `those`.
    pub(crate) fn sides(&self, these: &[Var], those: &[Var]) -> Option<(&Scalar, &Scalar)> {
        let Op::Compare(Comparison::Equal | Comparison::NotDistinct) = self.op else { return None };
        let is_of = |side: &Scalar, columns| side.is_within(columns) && side.uses_any(columns);
        let orders = [(&self.args[0], &self.args[1]), (&self.args[1], &self.args[0])];
        let found = orders.into_iter().find(|(one, two)| is_of(one, these) && is_of(two, those));
        found.filter(|_| !self.is_volatile() && !self.uses_time())
    }
}

impl Join {
    pub(crate) fn keys(&self) -> JoinKeys {
        let (left, right) = (self.left.columns(), self.right.columns());
        let takes_nulls = |it: &Scalar| it.op == Op::Compare(Comparison::NotDistinct);
        let nulls_match =
            self.on.iter().any(|it| takes_nulls(it) && it.sides(&left, &right).is_some());
        let mut keys = JoinKeys { nulls_match, ..JoinKeys::default() };
        for condition in &self.on {
            let sides = condition.sides(&left, &right);
            if let Some((left, right)) = sides {
                keys.left.push(left.clone());
                keys.right.push(right.clone());
            }
            if sides.is_none() || nulls_match && !takes_nulls(condition) {
                keys.rest.push(condition.clone());
            }
        }
        keys
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SortKey {
    pub(crate) var: Var,
    pub(crate) descending: bool,
    pub(crate) nulls_first: bool,
}

impl SortKey {
    pub(crate) fn ascending(var: Var) -> Self {
        Self { var, descending: false, nulls_first: false }
    }
}

/// An aggregate or a window function, by DataFusion's name for it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub(crate) output: Var,
    pub(crate) name: &'static str,
    pub(crate) args: Vec<Var>,
    /// These follow `args`.
    pub(crate) constants: Vec<Scalar>,
    pub(crate) distinct: bool,
    pub(crate) filter: Option<Var>,
}

impl Call {
    pub(crate) fn new(output: Var, name: &'static str, args: impl Into<Vec<Var>>) -> Self {
        Self {
            output,
            name,
            args: args.into(),
            constants: Vec::new(),
            distinct: false,
            filter: None,
        }
    }

    /// Whether its result follows from its last result and the changes. A sum of floats would drift.
    pub(crate) fn accumulates(&self) -> bool {
        let is_exact = self.name != "sum" || !self.output.ty.is_float();
        matches!(self.name, "count" | "sum" | "min" | "max")
            && is_exact
            && !self.distinct
            && self.filter.is_none()
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Var> {
        self.args.iter().chain(&self.filter)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Aggregate {
    pub(crate) input: Box<Rel>,
    /// With none, there is always one row.
    pub(crate) keys: Vec<Var>,
    pub(crate) calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub(crate) struct Window {
    pub(crate) input: Box<Rel>,
    pub(crate) partition: Vec<Var>,
    pub(crate) order: Vec<SortKey>,
    /// Whether the calls tell apart rows that are equal in `order`.
    pub(crate) sees_ties: bool,
    pub(crate) calls: Vec<(Call, WindowFrame)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub(crate) input: Box<Rel>,
    pub(crate) order: Vec<SortKey>,
    pub(crate) skip: usize,
    pub(crate) fetch: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Rel {
    Scan(Scan),
    /// Columns, and rows of constants.
    Values(Vec<Var>, Arc<Vec<Vec<Cell<'static>>>>),
    /// A later condition is tested only on the rows that the earlier ones have not ruled out.
    Filter(Box<Rel>, Vec<Scalar>),
    /// It has no columns but these.
    Project(Box<Rel>, Vec<(Var, Scalar)>),
    Join(Join),
    /// The columns, and each input with those that it has in their place.
    Union(Vec<Var>, Vec<(Rel, Vec<Var>)>),
    /// Each array's column gives way to one for its elements. The arrays advance side by side.
    Unnest(Box<Rel>, Vec<(Var, Var)>),
    Aggregate(Aggregate),
    Window(Window),
    Limit(Limit),
    /// Both inputs have the columns of the first, by position. The flag drops duplicates.
    Recursive(String, Box<Rel>, Box<Rel>, bool),
    /// The rows of the last step of the `Recursive` with that name.
    WorkTable(String, Vec<Var>),
}
