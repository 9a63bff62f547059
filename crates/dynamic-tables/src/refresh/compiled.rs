//! A dynamic table's SQL, bound to its inputs' columns and cut into stages.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use waldelta_model::{
    Column, DynamicTable, Mode, RefreshMode, RowKey, TableLayout, TableSchema, column_names,
    layout_of,
};
use waldelta_writer::Version;

use crate::error::{Error, Result};
use crate::lake::{TYPES_PROPERTY, column_type, describe_dynamic};
use crate::plan::{self, Ids, Method, Rel, Stage};
use crate::sql::{Binder, Statement, Table};
use crate::values::{Scalar, Type, Var};

/// The decimal places that a `numeric` without a declared scale starts with.
pub(crate) const FIRST_SCALE: u8 = 6;
const LARGEST_SCALE: u32 = 30;
const MOST_STAGES: usize = 100;
/// The table property that remembers how many places its values have needed.
pub(crate) const SCALE_PROPERTY: &str = "waldelta.sql.scale";
pub(super) const PLAN_PROPERTY: &str = "waldelta.sql.plan";

/// The inputs, by the names that the SQL has for them.
pub(crate) type Tables = BTreeMap<Vec<String>, Table>;

/// Runs `work` again with more decimal places, for as long as it asks for them.
pub(crate) fn with_enough_scale<T>(
    scale: &mut u8,
    mut work: impl FnMut(u8) -> Result<T>,
) -> Result<T> {
    loop {
        match work(*scale) {
            // Rounding up spares a rebuild for each further place.
            Err(Error::NeedsScale(needed @ ..=LARGEST_SCALE)) if needed > u32::from(*scale) => {
                *scale = needed.next_multiple_of(3) as u8
            }
            result => return result,
        }
    }
}

/// What one stage's Delta table must be like.
pub(super) struct Shape {
    pub(super) schema: Arc<TableSchema>,
    /// They include a digest of the plan. A table with other ones is built again.
    pub(super) properties: Vec<(&'static str, String)>,
}

impl Shape {
    pub(super) fn fits(&self, version: &Version) -> bool {
        self.properties
            .iter()
            .any(|(name, value)| *name == PLAN_PROPERTY && version.property(name) == Some(value))
    }

    fn new(stage: &Stage, columns: Vec<Column>, layout: TableLayout, scale: u8) -> Self {
        let TableLayout { partition_by, copy_on_write, change_feed, .. } = &layout;
        let digest = xxhash_rust::xxh3::xxh3_128(
            format!("{} {columns:?} {partition_by:?} {copy_on_write} {change_feed}", stage.name)
                .as_bytes(),
        );
        let types = Vec::from_iter(stage.columns.iter().map(|(_, var)| &var.ty));
        let properties = vec![
            (PLAN_PROPERTY, format!("{digest:032x}")),
            (TYPES_PROPERTY, serde_json::json!(types).to_string()),
            (SCALE_PROPERTY, scale.to_string()),
        ];
        Self {
            schema: TableSchema {
                columns,
                key: RowKey::WholeRow,
                layout,
                mode: Mode::Mirror,
                window: None,
            }
            .into(),
            properties,
        }
    }
}

pub(crate) struct Compiled {
    /// The query in one piece, as `verify` computes it.
    pub(crate) whole: Rel,
    /// Its columns, by their names in Delta.
    pub(crate) outputs: Vec<(String, Var)>,
    pub(crate) stages: Vec<Stage>,
    /// One for each stage.
    pub(super) shapes: Vec<Shape>,
}

fn check_names(outputs: &[(String, Var)]) -> Result<()> {
    let mut seen = HashSet::new();
    match outputs.iter().find(|(name, _)| !seen.insert(name)) {
        Some((name, _)) => {
            Err(Error::sql(format!("it has two columns named {name:?}. Rename one with AS")))
        }
        None if outputs.is_empty() => Err(Error::sql("it has no columns")),
        None => Ok(()),
    }
}

impl Compiled {
    pub(crate) fn new(
        definition: &DynamicTable,
        statement: &Statement,
        tables: &Tables,
        scale: u8,
    ) -> Result<Self> {
        let (ids, find) = (Ids::default(), |name: &[String]| tables.get(name).cloned());
        let (rel, outputs, _) = Binder::new(&find, &ids, scale).bind(statement)?.settle(&ids)?;
        check_names(&outputs)?;
        let names = column_names(outputs.iter().map(|(name, _)| name.as_str()), &[]);
        let column = |((own, var), name): (&(String, Var), &String)| Column {
            source_name: own.clone(),
            ..Column::new(name, column_type(&var.ty))
        };
        let mut columns = Vec::from_iter(outputs.iter().zip(&names).map(column));
        let layout = layout_of(&mut columns, &definition.options).map_err(Error::Sql)?;
        let vars = Vec::from_iter(outputs.into_iter().map(|(_, var)| var));
        let whole = plan::optimize(rel, &vars, &ids);
        let outputs = Vec::from_iter(names.into_iter().zip(vars));
        let stages = plan::stages(
            whole.clone(),
            outputs.clone(),
            definition.refresh == RefreshMode::Full,
            &ids,
        );
        if stages.len() > MOST_STAGES {
            return Err(Error::sql(format!(
                "it needs more than {MOST_STAGES} hidden tables. Split it into several dynamic tables"
            )));
        }
        for stage in stages.iter().filter(|_| definition.refresh == RefreshMode::Incremental) {
            if let Method::Full(reason) = stage.method {
                return Err(Error::sql(format!(
                    "refresh is \"incremental\", and it cannot be, since {reason}. Set refresh = \"auto\""
                )));
            }
        }
        let hidden = |stage: &Stage| {
            let columns =
                stage.columns.iter().map(|(name, var)| Column::new(name, column_type(&var.ty)));
            Shape::new(stage, columns.collect(), TableLayout::default(), scale)
        };
        let mut shapes = Vec::from_iter(stages[..stages.len() - 1].iter().map(hidden));
        shapes.push(Shape::new(&stages[stages.len() - 1], columns, layout, scale));
        Ok(Self { whole, outputs, stages, shapes })
    }

    pub(crate) fn uses_time(&self) -> bool {
        self.whole.any_scalar(Scalar::uses_time)
    }

    /// Whether a table with these properties is the result of this very plan.
    pub(crate) fn has_made(&self, version: &Version) -> bool {
        self.shapes[self.shapes.len() - 1].fits(version)
    }

    /// What other queries see of the result.
    pub(crate) fn as_table(&self, definition: &DynamicTable) -> Table {
        let schema = &self.shapes[self.shapes.len() - 1].schema;
        let types: Vec<Type> = self.outputs.iter().map(|(_, var)| var.ty.clone()).collect();
        describe_dynamic(
            &definition.target,
            &Vec::from_iter(schema.columns.iter().cloned().chain(schema.derived_columns())),
            &types,
        )
    }
}
