//! The entries of `[[dynamic_tables]]`, and the section `[sql]`.

use std::path::Path;
use std::time::Duration;

use waldelta_model::{
    DynamicTable, PartitionBy, Shaping, SqlLimits, TableName, TableOptions, Target, TargetLag,
};

use super::keys::{self, Root};
use super::values::MIB;
use super::{ConfigError, sources};

pub(super) fn limits(sql: &keys::Sql) -> SqlLimits {
    SqlLimits {
        memory: sql.memory.as_ref().map_or(512 * MIB, |size| size.0) as usize,
        cache: sql.cache.as_ref().map_or(20 * 1024 * MIB, |size| size.0),
        timeout: sql.timeout.map_or(Duration::from_secs(3600), |timeout| timeout.0),
    }
}

pub(super) fn name(text: &str) -> Option<TableName> {
    let is_plain = |part: &str| {
        !part.is_empty()
            && part.len() <= 63
            && !part.contains(['.', '"', '*'])
            && !part.contains(char::is_control)
    };
    Some(TableName::from_dotted(text))
        .filter(|name| is_plain(&name.schema) && is_plain(&name.table))
}

fn table(keys: &keys::DynamicTable, folder: &Path) -> Result<DynamicTable, ConfigError> {
    let invalid =
        |key: &str, problem: String| ConfigError::invalid(format!("dynamic_tables.{key}"), problem);
    let Some(name) = keys.name.as_ref().and_then(|text| name(text.trim())) else {
        let problem = "each [[dynamic_tables]] needs one such as \"gold.daily_revenue\", without quotes or a second dot";
        return Err(invalid("name", problem.into()));
    };
    let sql = match (&keys.sql, &keys.sql_file) {
        (Some(sql), None) => sql.clone(),
        (None, Some(file)) => {
            let path = folder.join(&file.0);
            sources::read_text(&path).map_err(|problem| {
                invalid("sql_file", format!("cannot read {}: {problem}", path.display()))
            })?
        }
        _ => return Err(invalid("sql", format!("{name} needs either this or sql_file"))),
    };
    let shaping = Shaping {
        partition_by: keys.partition_by.0.iter().map(|text| PartitionBy::parse(text)).collect(),
        copy_on_write: keys.deletion_vectors == Some(false),
        change_feed: keys.change_feed,
        ..Shaping::default()
    };
    Ok(DynamicTable {
        name: name.to_string(),
        target: Target::default_for(&name),
        // A text that spans lines must mean the same, whichever system saved it.
        sql: sql.replace("\r\n", "\n"),
        lag: keys.target_lag.map_or(TargetLag::Within(Duration::from_secs(60)), |lag| lag.0),
        refresh: keys.refresh.0,
        options: TableOptions {
            shaping,
            cluster_by: keys.cluster_by.0.clone(),
            paused: keys.paused,
            ..TableOptions::default()
        },
    })
}

/// A relative `sql_file` lies beside the configuration `file`.
pub(super) fn tables(root: &Root, file: Option<&Path>) -> Result<Vec<DynamicTable>, ConfigError> {
    let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
    root.dynamic_tables.iter().map(|keys| table(keys, folder)).collect()
}
