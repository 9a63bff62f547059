//! Warnings about a table that is replicated rightly, but whose target would mislead a reader who does
//! not know of them. Each gives the cause in its first sentence, and the fix in the others.

use waldelta_model::{ColumnDef, Shaping, TableDef, TypeOverride};
use waldelta_wal_reader::Table;

use crate::transform::{by_default, is_key};

const NAMED_COLUMNS: usize = 5;

/// What a query on the source shows, and the target lacks.
pub fn missing_from_target(table: &Table) -> Vec<String> {
    let inherited = table.inheriting_table.iter().map(|inheriting_table| {
        format!(
            "other tables inherit from it, such as {inheriting_table}, and their rows are not in its target. Set \
             children = true to include them. Or select them too, by name or with a glob such as \"{}.*\", and read all with UNION ALL",
            inheriting_table.schema
        )
    });
    let generated = table.left_out.iter().map(|column| {
        format!(
            "the generated column {column:?} is left out, since the server does not publish it. Compute it in your queries"
        )
    });
    inherited.chain(generated).collect()
}

/// The `numeric` columns that become strings, and for which no option has chosen that.
pub fn numbers_as_text<'a>(table: &'a TableDef, shaping: &Shaping) -> Vec<&'a ColumnDef> {
    let is_unchosen = |&(position, column): &(usize, &ColumnDef)| {
        let accepts_text =
            shaping.numeric == Some(TypeOverride::String) && column.is_numeric_without_precision();
        column.is_numeric_as_text()
            && by_default(column, shaping, is_key(table, position)) == column.column_type
            && !accepts_text
            && !shaping.hides(&column.name)
            && !shaping.types.contains_key(&column.name)
            // A partition column cannot be a decimal.
            && shaping.partition_by.iter().all(|partition| partition.column != column.name)
    };
    table.columns.iter().enumerate().filter(is_unchosen).map(|(_, column)| column).collect()
}

fn on_numbers_as_text(table: &TableDef, shaping: &Shaping) -> Option<String> {
    let columns = numbers_as_text(table, shaping);
    let first = &columns.first()?.name;
    let mut names =
        Vec::from_iter(columns.iter().take(NAMED_COLUMNS).map(|c| format!("{:?}", c.name)));
    names.extend((columns.len() > NAMED_COLUMNS).then(|| "others".into()));
    let option = match shaping.numeric.is_none()
        && columns.iter().all(|column| column.is_numeric_without_precision())
    {
        true => "numeric = \"decimal(38,9)\" in [defaults]".into(),
        false => format!("types = {{ {first:?} = \"decimal(38,9)\" }}"),
    };
    Some(format!(
        "its numeric values in {} are stored as strings, so readers sort and compare them as text, where 98.75 is \
         more than 250. Set {option}. With \"string\" as the type, they stay text and this warning ends",
        names.join(", ")
    ))
}

pub fn all(table: &Table, shaping: &Shaping) -> Vec<String> {
    let mut warnings = missing_from_target(table);
    warnings.extend(on_numbers_as_text(&table.definition, shaping));
    warnings
}
