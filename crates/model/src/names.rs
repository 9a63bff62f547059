//! Names in SQL, in the lake's folders and in Delta schemas.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Column names that Delta readers or waldelta's own added columns use.
const RESERVED_COLUMNS: [&str; 4] =
    [crate::RESCUED, "_change_type", "_commit_version", "_commit_timestamp"];
const RESERVED_FOLDERS: [&str; 3] = ["_waldelta", "_delta_log", "_change_data"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    /// Reads `schema.table`, or a table of `public`. It knows no quotes.
    pub fn from_dotted(text: &str) -> Self {
        let (schema, table) = text.split_once('.').unwrap_or(("public", text));
        Self { schema: schema.into(), table: table.into() }
    }

    /// Whether it is a table of the Postgres state store.
    pub fn is_own_state(&self) -> bool {
        self.schema == "waldelta"
            && ["checkpoints", "records", "migrations"].contains(&&*self.table)
    }

    pub fn to_sql(&self) -> String {
        format!("{}.{}", quote_identifier(&self.schema), quote_identifier(&self.table))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// As [`quote_identifier`], with control characters escaped, for SQL that is printed. Not for the
/// replication protocol or `regclass`, which know no such escapes.
pub fn printable_identifier(name: &str) -> String {
    if !name.contains(char::is_control) {
        return quote_identifier(name);
    }
    format!("U&{}", quote_identifier(&escape_controls(&name.replace('\\', "\\\\"), "\\")))
}

/// Right whatever `standard_conforming_strings` is. It has no control character.
pub fn quote_literal(text: &str) -> String {
    format!("E'{}'", escape_controls(&text.replace('\\', "\\\\").replace('\'', "''"), "\\u"))
}

/// Writes each control character as `prefix` and four hexadecimal digits.
pub fn escape_controls(text: &str, prefix: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => escaped += &format!("{prefix}{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

/// The folder of one Delta table, relative to the lake. It cannot lead out of the lake.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Target(String);

impl Target {
    pub fn default_for(name: &TableName) -> Target {
        Target(format!("{}/{}", folder_name(&name.schema), folder_name(&name.table)))
    }

    /// `template` with the folders' names of a schema and a table in place of `{schema}` and `{table}`.
    pub fn from_template(template: &str, name: &TableName) -> Result<Target, String> {
        let path = template
            .replace("{schema}", &folder_name(&name.schema))
            .replace("{table}", &folder_name(&name.table));
        Target::try_from(path)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its path as one name, for a record of the state.
    pub fn record_id(&self) -> String {
        self.0.replace('/', "+")
    }

    /// The folders that contain this one.
    pub fn ancestors(&self) -> impl Iterator<Item = Target> {
        self.0.match_indices('/').map(|(end, _)| Target(self.0[..end].to_owned()))
    }
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(path: String) -> Result<Target, String> {
        let valid = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && !RESERVED_FOLDERS.contains(&part)
                && part.chars().all(|c| is_plain(c) || c.is_alphanumeric() || c == '.')
        };
        let trimmed = path.trim_end_matches('/');
        if trimmed.split('/').all(valid) {
            return Ok(Target(trimmed.to_owned()));
        }
        Err(format!(
            "target {path:?} is not a folder inside the lake: join names of letters, digits, `_`, `-` \
             and `.` with `/`, such as \"sales/orders\""
        ))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// No plain name has a dot, so a changed name never collides with an unchanged one.
fn folder_name(name: &str) -> String {
    if name.chars().all(is_plain) && !RESERVED_FOLDERS.contains(&name) {
        return name.to_owned();
    }
    let plain: String = name.chars().map(|c| if is_plain(c) { c } else { '_' }).collect();
    format!("{plain}.{:08x}", crc32fast::hash(name.as_bytes()))
}

/// The Delta names of a table's columns. Each depends only on the columns before it, so adding a
/// column renames none. A changed name always ends in a hash of the original, so that it cannot be
/// taken for another column's own name.
pub fn column_names<'a>(
    source_names: impl IntoIterator<Item = &'a str>,
    added: &[crate::Column],
) -> Vec<String> {
    let refused = |c: char| " ,;{}()=".contains(c) || c.is_control();
    let mut taken: HashSet<String> = RESERVED_COLUMNS.map(str::to_owned).into();
    taken.extend(added.iter().map(|column| column.name.clone()));
    let safe_name = |source: &str| {
        let mut name = source.to_owned();
        while name.contains(refused) || !taken.insert(name.to_lowercase()) {
            let hash = crc32fast::hash(source.as_bytes());
            name = format!("{}_{hash:08x}", name.replace(|c: char| !c.is_alphanumeric(), "_"));
        }
        name
    };
    source_names.into_iter().map(safe_name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(schema: &str, table: &str) -> String {
        Target::default_for(&TableName { schema: schema.into(), table: table.into() }).0
    }

    #[test]
    fn odd_table_names_get_distinct_folders_inside_the_lake() {
        assert_eq!(target("public", "Order-2"), "public/Order-2");
        let odd = ["..", "a b", "a/b", "a_b", "é", "_delta_log"].map(|t| target("_waldelta", t));
        assert_eq!(odd.iter().collect::<HashSet<_>>().len(), odd.len());
        for folder in odd {
            assert!(Target::try_from(folder.clone()).is_ok(), "{folder}");
        }
    }

    #[test]
    fn targets_that_leave_the_lake_are_refused() {
        for path in ["", "/abs", "../x", "a//b", "a/../b", "_waldelta/x", "a/_delta_log", "a b"] {
            assert!(Target::try_from(path.to_owned()).is_err(), "{path}");
        }
    }

    #[test]
    fn only_names_that_readers_refuse_are_changed() {
        assert_eq!(
            column_names(["Id", "id", "a b", "a_b", "_change_type", "a.b"], &[]),
            ["Id", "id_bf396750", "a_b_806c5cd3", "a_b", "_change_type_b1b4ac6c", "a.b"]
        );
    }
}
