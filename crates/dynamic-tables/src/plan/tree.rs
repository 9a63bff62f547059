//! Builds and walks trees of operators.

use super::{Aggregate, Call, Join, JoinKind, Limit, Rel, Scan, Window};
use crate::values::{Scalar, Var};

impl Rel {
    /// One row with no columns.
    pub(crate) fn single() -> Self {
        Self::Values(Vec::new(), vec![Vec::new()].into())
    }

    pub(crate) fn is_single(&self) -> bool {
        matches!(self, Self::Values(columns, rows) if columns.is_empty() && rows.len() == 1)
    }

    pub(crate) fn filter(self, conditions: Vec<Scalar>) -> Self {
        if conditions.is_empty() { self } else { Self::Filter(self.into(), conditions) }
    }

    pub(crate) fn project(self, items: Vec<(Var, Scalar)>) -> Self {
        Self::Project(self.into(), items)
    }

    /// Keeps its columns, and adds or replaces these.
    pub(crate) fn extend(self, items: Vec<(Var, Scalar)>) -> Self {
        if items.is_empty() {
            return self;
        }
        let kept =
            self.columns().into_iter().filter(|var| items.iter().all(|(new, _)| new.id != var.id));
        let mut all = Vec::from_iter(kept.map(|var| var.passed_on()));
        all.extend(items);
        self.project(all)
    }

    pub(crate) fn join(self, kind: JoinKind, right: Self, on: Vec<Scalar>) -> Self {
        Self::Join(Join { kind, left: self.into(), right: right.into(), on })
    }

    pub(crate) fn aggregate(self, keys: Vec<Var>, calls: Vec<Call>) -> Self {
        Self::Aggregate(Aggregate { input: self.into(), keys, calls })
    }

    pub(crate) fn columns(&self) -> Vec<Var> {
        match self {
            Self::Scan(scan) => scan.columns.iter().map(|(_, var)| var.clone()).collect(),
            Self::Values(columns, _) | Self::Union(columns, _) | Self::WorkTable(_, columns) => {
                columns.clone()
            }
            Self::Filter(input, _)
            | Self::Limit(Limit { input, .. })
            | Self::Recursive(_, input, ..) => input.columns(),
            Self::Project(_, items) => items.iter().map(|(var, _)| var.clone()).collect(),
            Self::Join(Join { kind, left, right, .. }) => match kind {
                JoinKind::Semi | JoinKind::Anti => left.columns(),
                JoinKind::Mark(mark) => [left.columns(), vec![mark.clone()]].concat(),
                _ => [left.columns(), right.columns()].concat(),
            },
            Self::Unnest(input, arrays) => {
                let element = |var: Var| {
                    let found = arrays.iter().find(|(array, _)| array.id == var.id);
                    found.map_or(var, |(_, element)| element.clone())
                };
                input.columns().into_iter().map(element).collect()
            }
            Self::Aggregate(Aggregate { keys, calls, .. }) => {
                keys.iter().chain(calls.iter().map(|call| &call.output)).cloned().collect()
            }
            Self::Window(Window { input, calls, .. }) => input
                .columns()
                .into_iter()
                .chain(calls.iter().map(|(call, _)| call.output.clone()))
                .collect(),
        }
    }

    pub(crate) fn inputs(&self) -> Vec<&Self> {
        match self {
            Self::Scan(_) | Self::Values(..) | Self::WorkTable(..) => Vec::new(),
            Self::Filter(input, _) | Self::Project(input, _) | Self::Unnest(input, _) => {
                vec![input]
            }
            Self::Aggregate(Aggregate { input, .. })
            | Self::Window(Window { input, .. })
            | Self::Limit(Limit { input, .. }) => vec![input],
            Self::Join(Join { left, right, .. }) | Self::Recursive(_, left, right, _) => {
                vec![left, right]
            }
            Self::Union(_, inputs) => inputs.iter().map(|(input, _)| input).collect(),
        }
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Scan(_) | Self::Values(..) | Self::WorkTable(..) => Vec::new(),
            Self::Filter(input, _) | Self::Project(input, _) | Self::Unnest(input, _) => {
                vec![input]
            }
            Self::Aggregate(Aggregate { input, .. })
            | Self::Window(Window { input, .. })
            | Self::Limit(Limit { input, .. }) => vec![input],
            Self::Join(Join { left, right, .. }) | Self::Recursive(_, left, right, _) => {
                vec![left, right]
            }
            Self::Union(_, inputs) => inputs.iter_mut().map(|(input, _)| input).collect(),
        }
    }

    pub(crate) fn map_inputs(mut self, mut map: impl FnMut(Self) -> Self) -> Self {
        for input in self.inputs_mut() {
            *input = map(std::mem::replace(input, Self::single()));
        }
        self
    }

    /// Its own expressions, without those of its inputs.
    pub(crate) fn scalars(&self) -> Vec<&Scalar> {
        match self {
            Self::Filter(_, conditions) | Self::Join(Join { on: conditions, .. }) => {
                conditions.iter().collect()
            }
            Self::Project(_, items) => items.iter().map(|(_, scalar)| scalar).collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn map_scalars(mut self, map: impl Fn(&Scalar) -> Scalar) -> Self {
        match &mut self {
            Self::Filter(_, conditions) | Self::Join(Join { on: conditions, .. }) => {
                *conditions = conditions.iter().map(map).collect();
            }
            Self::Project(_, items) => {
                items.iter_mut().for_each(|(_, scalar)| *scalar = map(scalar))
            }
            _ => {}
        }
        self
    }

    /// This operator and all below it.
    pub(crate) fn all(&self) -> Vec<&Self> {
        let (mut all, mut next) = (vec![self], 0);
        while let Some(&rel) = all.get(next) {
            all.extend(rel.inputs());
            next += 1;
        }
        all
    }

    pub(crate) fn any_scalar(&self, test: impl Fn(&Scalar) -> bool) -> bool {
        self.all().into_iter().flat_map(Self::scalars).any(test)
    }

    pub(crate) fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.all()
            .into_iter()
            .filter_map(|rel| if let Self::Scan(scan) = rel { Some(scan) } else { None })
    }
}
