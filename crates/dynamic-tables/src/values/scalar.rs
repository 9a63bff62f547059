//! Typed expressions. A column is a number that the binder gave out, so names play no part.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;

use super::{Batch, Cell, Type, Value, build_array};
use crate::error::{Error, Result};

/// What a function may produce for one batch of rows.
const MOST_RESULT_BYTES: usize = 256 << 20;

pub(crate) type Id = u32;

/// It stands on both sides of an id in `Debug` output, where any text has its control characters escaped.
pub(crate) const ID_MARK: char = '\x01';

/// A column of some operator's rows. No operator has two columns with one id.
#[derive(Clone, PartialEq)]
pub(crate) struct Var {
    pub(crate) id: Id,
    pub(crate) ty: Type,
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{ID_MARK}{}{ID_MARK}: {:?}", self.id, self.ty)
    }
}

impl Var {
    pub(crate) fn scalar(&self) -> Scalar {
        Scalar { op: Op::Column(self.id), args: Vec::new(), ty: self.ty.clone() }
    }

    /// The item of a projection that passes this column on.
    pub(crate) fn passed_on(&self) -> (Var, Scalar) {
        (self.clone(), self.scalar())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    NotDistinct,
}

type Kernel = dyn Fn(&[Value], usize) -> Result<ArrayRef> + Send + Sync;

/// Two functions with one name, and the same types of arguments and result, must do the same.
#[derive(Clone)]
pub(crate) struct Function {
    name: Arc<str>,
    pub(super) kernel: Arc<Kernel>,
    is_volatile: bool,
    can_fail: bool,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && !self.is_volatile
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Column(Id),
    Constant(Cell<'static>),
    /// The time of the refresh.
    Now,
    Compare(Comparison),
    And,
    Or,
    Not,
    IsNull,
    /// The arguments are a condition and its result, any number of times, and then the default.
    Case,
    Coalesce,
    Call(Function),
}

#[derive(Clone, PartialEq)]
pub(crate) struct Scalar {
    pub(crate) op: Op,
    pub(crate) args: Vec<Scalar>,
    pub(crate) ty: Type,
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_column() {
            Some(var) => var.fmt(f),
            None => write!(f, "{:?}{:?}: {:?}", self.op, self.args, self.ty),
        }
    }
}

impl Scalar {
    pub(crate) fn constant(value: impl Into<Cell<'static>>, ty: Type) -> Self {
        Self { op: Op::Constant(value.into()), args: Vec::new(), ty }
    }

    pub(crate) fn null(ty: Type) -> Self {
        Self::constant(Cell::Null, ty)
    }

    pub(crate) fn boolean(op: Op, args: impl Into<Vec<Self>>) -> Self {
        Self { op, args: args.into(), ty: Type::Bool }
    }

    /// Both sides must have one Arrow type.
    pub(crate) fn compare(self, comparison: Comparison, other: Self) -> Self {
        Self::boolean(Op::Compare(comparison), [self, other])
    }

    pub(crate) fn negated(mut self) -> Self {
        match self.op {
            Op::Not => self.args.remove(0),
            _ => Self::boolean(Op::Not, [self]),
        }
    }

    pub(crate) fn is_null(&self) -> Self {
        Self::boolean(Op::IsNull, [self.clone()])
    }

    pub(crate) fn or_else(self, default: Self) -> Self {
        Self { op: Op::Coalesce, ty: self.ty.clone(), args: vec![self, default] }
    }

    /// This value where `condition` is true, and else NULL.
    pub(crate) fn only_if(self, condition: Self) -> Self {
        let ty = self.ty.clone();
        Self { op: Op::Case, args: vec![condition, self, Self::null(ty.clone())], ty }
    }

    /// A function of whole arrays. It is given the number of rows too.
    pub(crate) fn kernel(
        name: &str,
        ty: Type,
        args: impl Into<Vec<Self>>,
        kernel: impl Fn(&[Value], usize) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let (name, kernel) = (name.into(), Arc::new(kernel));
        let function = Function { name, kernel, is_volatile: false, can_fail: true };
        Self { op: Op::Call(function), args: args.into(), ty }
    }

    /// A function of one row's values, which may be NULL.
    pub(crate) fn lenient(
        name: &str,
        ty: Type,
        args: impl Into<Vec<Self>>,
        function: impl Fn(&[Cell<'_>]) -> Result<Cell<'static>> + Send + Sync + 'static,
    ) -> Self {
        Self::by_row(name, ty, args.into(), Box::new(function))
    }

    /// A function of one row's values, which is NULL if one of them is.
    pub(crate) fn strict<T: Into<Cell<'static>>>(
        name: &str,
        ty: Type,
        args: impl Into<Vec<Self>>,
        function: impl Fn(&[Cell<'_>]) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self::lenient(name, ty, args, move |cells| match cells.iter().any(Cell::is_null) {
            true => Ok(Cell::Null),
            false => function(cells).map(Into::into),
        })
    }

    #[expect(
        clippy::type_complexity,
        reason = "the box keeps the loop from being compiled many times"
    )]
    fn by_row(
        name: &str,
        ty: Type,
        args: Vec<Self>,
        function: Box<dyn Fn(&[Cell<'_>]) -> Result<Cell<'static>> + Send + Sync>,
    ) -> Self {
        Self::kernel(name, ty.clone(), args, move |values, rows| {
            let (mut results, mut cells, mut bytes) = (Vec::with_capacity(rows), Vec::new(), 0);
            for row in 0..rows {
                cells.clear();
                cells.extend(values.iter().map(|value| value.cell(row)));
                let result = function(&cells)?;
                bytes += result.size();
                if bytes > MOST_RESULT_BYTES {
                    return Err(Error::data("a function's results for one batch exceed 256 MiB"));
                }
                results.push(result);
            }
            build_array(&results, &ty)
        })
    }

    /// Marks a call whose result can differ each time.
    pub(crate) fn volatile(mut self) -> Self {
        if let Op::Call(function) = &mut self.op {
            function.is_volatile = true;
        }
        self
    }

    /// Marks a call that succeeds for all arguments, so that it needs no guard.
    pub(crate) fn infallible(mut self) -> Self {
        if let Op::Call(function) = &mut self.op {
            function.can_fail = false;
        }
        self
    }

    pub(crate) fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.args.iter().any(|arg| arg.any(test))
    }

    pub(crate) fn uses_time(&self) -> bool {
        self.any(&|it| it.op == Op::Now)
    }

    pub(crate) fn is_volatile(&self) -> bool {
        self.any(&|it| matches!(&it.op, Op::Call(function) if function.is_volatile))
    }

    /// An identity for each volatile call, which its clones share.
    pub(crate) fn volatile_calls(&self) -> Vec<usize> {
        let own = match &self.op {
            Op::Call(it) if it.is_volatile => Some(Arc::as_ptr(&it.kernel).addr()),
            _ => None,
        };
        self.args.iter().flat_map(Self::volatile_calls).chain(own).collect()
    }

    pub(crate) fn can_fail(&self) -> bool {
        self.any(&|it| matches!(&it.op, Op::Call(function) if function.can_fail))
    }

    pub(crate) fn size(&self) -> usize {
        1 + self.args.iter().map(Self::size).sum::<usize>()
    }

    pub(crate) fn as_column(&self) -> Option<Var> {
        let Op::Column(id) = self.op else { return None };
        Some(Var { id, ty: self.ty.clone() })
    }

    pub(crate) fn as_constant(&self) -> Option<&Cell<'static>> {
        if let Op::Constant(value) = &self.op { Some(value) } else { None }
    }

    pub(crate) fn ids(&self) -> BTreeSet<Id> {
        let own = self.as_column().map(|var| var.id);
        self.args.iter().flat_map(Self::ids).chain(own).collect()
    }

    /// Whether it uses no columns but these.
    pub(crate) fn is_within(&self, columns: &[Var]) -> bool {
        !self.any(&|it| matches!(it.op, Op::Column(id) if columns.iter().all(|var| var.id != id)))
    }

    pub(crate) fn uses_any(&self, columns: &[Var]) -> bool {
        self.any(&|it| matches!(it.op, Op::Column(id) if columns.iter().any(|var| var.id == id)))
    }

    /// Replaces the outermost parts for which `replacement` gives something.
    pub(crate) fn replace(&self, replacement: &impl Fn(&Self) -> Option<Self>) -> Self {
        let Some(new) = replacement(self) else {
            let args = self.args.iter().map(|arg| arg.replace(replacement)).collect();
            return Self { op: self.op.clone(), args, ty: self.ty.clone() };
        };
        Self { ty: self.ty.clone(), ..new }
    }

    /// Replaces columns by their definitions.
    pub(crate) fn substitute(&self, items: &[(Var, Self)]) -> Self {
        self.replace(&|it| {
            let found = items.iter().find(|(var, _)| it.op == Op::Column(var.id));
            found.map(|(_, definition)| definition.clone())
        })
    }

    /// Computes what depends on no row. `now` is the time of the refresh, once that is known.
    pub(crate) fn fold(mut self, now: Option<i64>) -> Result<Self> {
        self.args = self.args.into_iter().map(|arg| arg.fold(now)).collect::<Result<_>>()?;
        match (&self.op, now) {
            (Op::Now, Some(now)) => return Ok(Self::constant(now, self.ty)),
            (Op::Now | Op::Column(_) | Op::Constant(_), _) => return Ok(self),
            _ if self.args.iter().any(|arg| arg.as_constant().is_none()) => return Ok(self),
            _ if self.is_volatile() => return Ok(self),
            _ => {}
        }
        let value = self.array(&Batch::new(Vec::new(), 1))?;
        Ok(Self::constant(Cell::at(&value, 0).owned(), self.ty))
    }

    /// Conditions that are all true exactly where this one is.
    pub(crate) fn conjuncts(mut self) -> Vec<Self> {
        let is_never_true = |it: &Self| {
            it.op == Op::And && it.args.iter().any(|arg| arg.op == Op::Constant(Cell::Null))
        };
        match self.op {
            Op::Constant(Cell::Bool(true)) => Vec::new(),
            Op::And => self.args.into_iter().flat_map(Self::conjuncts).collect(),
            Op::Not if self.args[0].op == Op::Or => {
                let alternatives = self.args.remove(0).args.into_iter();
                alternatives.flat_map(|it| it.negated().conjuncts()).collect()
            }
            Op::Or if !self.args.iter().all(is_never_true) => {
                let alternatives = self.args.into_iter().filter(|it| !is_never_true(it));
                Self::factor(alternatives.map(Self::conjuncts).collect())
            }
            _ => vec![self],
        }
    }

    /// Takes what all alternatives have out of them, since a join's key may be among that.
    fn factor(mut alternatives: Vec<Vec<Self>>) -> Vec<Self> {
        if alternatives.len() == 1 {
            return alternatives.remove(0);
        }
        let mut shared = alternatives[0].clone();
        shared.retain(|it| !it.can_fail() && alternatives.iter().all(|other| other.contains(it)));
        let rest = alternatives.into_iter().map(|mut conjuncts| {
            conjuncts.retain(|it| !shared.contains(it));
            Self::all(conjuncts)
        });
        let rest = Self::boolean(Op::Or, Vec::from_iter(rest));
        shared.push(rest);
        shared
    }

    pub(crate) fn all(mut conditions: Vec<Self>) -> Self {
        match conditions.len() {
            0 => Self::constant(true, Type::Bool),
            1 => conditions.remove(0),
            _ => Self::boolean(Op::And, conditions),
        }
    }
}
