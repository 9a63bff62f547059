//! Hands one of our expressions to DataFusion, as a function of the columns that it uses.

use std::hash::{Hash, Hasher};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::error::Result as Planned;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::values::{Batch, Id, Op, Scalar};

pub(super) fn name(id: Id) -> String {
    format!("c{id}")
}

pub(super) fn column(id: Id) -> Expr {
    Expr::Column(Column::new_unqualified(name(id)))
}

#[derive(Debug)]
struct Compiled {
    /// No other function of the plan has it.
    name: String,
    scalar: Scalar,
    ids: Vec<Id>,
    signature: Signature,
}

impl PartialEq for Compiled {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Compiled {}

impl Hash for Compiled {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Compiled {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(self.scalar.ty.arrow())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let columns = self
            .ids
            .iter()
            .zip(call.args)
            .map(|(&id, arg)| Ok((id, arg.into_array(call.number_rows)?)));
        let batch = Batch::new(columns.collect::<Planned<_>>()?, call.number_rows);
        Ok(ColumnarValue::Array(self.scalar.array(&batch)?))
    }
}

/// `number` must be new to the plan. The expression must not use the time.
pub(super) fn compile(scalar: Scalar, number: u32) -> Expr {
    if let Op::Column(id) = scalar.op {
        return column(id);
    }
    let ids = Vec::from_iter(scalar.ids());
    // A stable function would be computed while planning, or moved past the filter that guards it.
    let signature = match ids.len() {
        0 => Signature::nullary(Volatility::Volatile),
        count => Signature::any(count, Volatility::Volatile),
    };
    let args = ids.iter().map(|&id| column(id)).collect();
    ScalarUDF::new_from_impl(Compiled { name: format!("e{number}"), scalar, ids, signature })
        .call(args)
}
