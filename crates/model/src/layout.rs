//! The layout that options give to a table, or why they do not fit its columns.

use crate::{Column, ColumnType, PartitionBy, Partitioning, Shaping, TableLayout, TableOptions};

/// The position of the column that an option names.
pub fn find_column(columns: &[Column], option: &str, name: &str) -> Result<usize, String> {
    let found = columns.iter().rposition(|column| column.source_name == name);
    found.ok_or_else(|| format!("`{option}` names the column {name:?}, which the target does not have. Correct the option"))
}

/// It also marks the partition columns that hold strings.
pub fn layout_of(columns: &mut [Column], options: &TableOptions) -> Result<TableLayout, String> {
    use ColumnType::{
        Boolean, Date, Integer, Long, NonEmptyString, Short, Timestamp, TimestampNtz,
    };

    let mut partition_by: Vec<Partitioning> = Vec::new();
    for PartitionBy { column: source_name, unit } in &options.shaping.partition_by {
        let column = find_column(columns, "partition_by", source_name)?;
        let name = match (&columns[column].column_type, unit) {
            (Date | Timestamp | TimestampNtz, Some(unit)) => {
                format!("{}_{}", columns[column].name, format!("{unit:?}").to_lowercase())
            }
            (Boolean | Short | Integer | Long | Date | NonEmptyString, None) => {
                columns[column].name.clone()
            }
            (ColumnType::String, None) => {
                columns[column].column_type = NonEmptyString;
                columns[column].name.clone()
            }
            _ => {
                return Err(format!(
                    "`partition_by` cannot use {source_name:?} so. It takes strings, integers, booleans and dates, and \
                     year(), month(), day() or hour() of a date or timestamp"
                ));
            }
        };
        let is_taken = unit.is_some()
            && columns.iter().any(|column| column.name.to_lowercase() == name.to_lowercase());
        if is_taken || partition_by.iter().any(|earlier| earlier.name == name) {
            return Err(format!("`partition_by` would give the target the column {name:?} twice"));
        }
        partition_by.push(Partitioning { name, column, unit: *unit });
    }
    if partition_by.iter().filter(|partitioning| partitioning.unit.is_none()).count()
        == columns.len()
    {
        return Err("`partition_by` and `exclude_columns` must leave at least one column for the data files".into());
    }
    let cluster_by = options
        .cluster_by
        .iter()
        .map(|name| find_column(columns, "cluster_by", name))
        .collect::<Result<_, _>>()?;
    let Shaping { copy_on_write, change_feed, mode, .. } = options.shaping;
    // Rows that are hardly ever removed are not worth shutting out the readers that lack deletion vectors.
    let copy_on_write = copy_on_write || mode.only_grows();
    Ok(TableLayout { partition_by, cluster_by, copy_on_write, change_feed })
}
