//! Turns `--erase COLUMN=VALUE` into what the writer of one replicated table needs.

use waldelta_model::{Column, ColumnDef, Mode, Target, quote_identifier, quote_literal};
use waldelta_state::{Covered, Erasure, TargetRecord};
use waldelta_wal_reader::Sql;

use crate::{Error, MaskKey};

const INCOMPARABLE: &str = "the column cannot be compared with that value";

/// None if the server finds fault with the value. Its error would repeat it.
async fn ask(sql: &Sql, query: &str) -> Result<Option<String>, Error> {
    match sql.value(query, &[]).await {
        Err(error)
            if error.code().is_some_and(|code| {
                code.starts_with("22") || code.starts_with("23") || code == "42883"
            }) =>
        {
            Ok(None)
        }
        answer => Ok(answer?),
    }
}

/// The value as the stream would have it in this column, unless the column would round it or cut it short.
async fn source_text(sql: &Sql, column: &ColumnDef, value: &str) -> Result<Option<String>, Error> {
    let names = "SELECT ARRAY[format_type($1, $2), format_type($1, -1)]";
    let names: Vec<String> = sql.value(names, &[&column.type_oid, &column.typmod]).await?;
    let casts = Vec::from_iter(
        names.iter().map(|name| format!("CAST({} AS {name})", quote_literal(value))),
    );
    let is_exact = if column.typmod == -1 { "true".into() } else { casts.join(" = ") };
    ask(
        sql,
        &format!(
            "SELECT CASE WHEN {is_exact} THEN format('%s', {}) END",
            casts.first().map_or("NULL", String::as_str)
        ),
    )
    .await
}

async fn is_in_source(
    sql: &Sql,
    covered: &Covered,
    stored: &Column,
    text: &str,
) -> Result<Option<bool>, Error> {
    let (table, column, text) = (
        covered.definition.name.to_sql(),
        quote_identifier(&stored.source_name),
        quote_literal(text),
    );
    let mut test = format!("{column} = {text}");
    // As the erasure itself does.
    if stored.ignores_padding() {
        test += &format!(" OR rtrim({column}::text) = rtrim({text})");
    }
    Ok(ask(sql, &format!("SELECT EXISTS (SELECT FROM {table} WHERE {test})::text"))
        .await?
        .map(|answer| answer == "true"))
}

/// The text in each form that rows may have it in. None if one of those cannot be made any more.
fn forms(column: &Column, text: &str, key: Option<&MaskKey>) -> Option<Vec<String>> {
    let is_hashed =
        column.earlier_forms.iter().chain(&column.mask).any(|form| form.starts_with("hash"));
    let form = |mask: Option<&str>| match (mask, key) {
        (None, _) => Some(Some(text.to_owned())),
        (Some(Column::OTHER_VALUES), _) if is_hashed => None,
        (Some("null" | Column::ABSENT | Column::OTHER_VALUES), _) => Some(None),
        (Some(mask), Some(key)) if mask == key.mask() => {
            Some(Some(String::from_utf8_lossy(&key.hash(text.as_bytes())).into_owned()))
        }
        _ => None,
    };
    let masks =
        column.earlier_forms.iter().map(|form| Some(form.as_str())).chain([column.mask.as_deref()]);
    Some(masks.map(form).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// For one stored column of one target.
pub(super) struct Plan {
    pub(super) erasure: Erasure,
    pub(super) column: Column,
    /// The value in each form that the column may have it in.
    pub(super) forms: Vec<String>,
}

pub(super) struct Eraser<'a> {
    pub(super) sql: &'a Sql,
    pub(super) value: &'a str,
    pub(super) key: Option<&'a MaskKey>,
}

impl Eraser<'_> {
    pub(super) async fn plan(
        &self,
        target: &Target,
        record: &TargetRecord,
        covered: &Covered,
        column: Column,
    ) -> Result<Plan, Error> {
        let refuse = |problem: &str| {
            Error::InvalidSelection(format!("cannot erase from {target}: {problem}"))
        };
        let source =
            covered.definition.columns.iter().find(|source| source.name == column.source_name);
        let text = match source {
            _ if column.column_type != *column.column_type.scalar() => None,
            Some(source) => source_text(self.sql, source, self.value).await?,
            None => Some(self.value.to_owned()),
        };
        let text = text.ok_or_else(|| refuse(INCOMPARABLE))?;
        let (mode, keeps_partitions) = (covered.shaping.mode, !record.kept_partitions.is_empty());
        // Such a table cannot tell which of its rows the source still has.
        let is_gone = source.is_some() && (mode == Mode::Append || keeps_partitions);
        if is_gone
            && is_in_source(self.sql, covered, &column, &text)
                .await?
                .ok_or_else(|| refuse(INCOMPARABLE))?
        {
            return Err(refuse("the source still has such a row. Delete it there first"));
        }
        let (forms, values) = match forms(&column, &text, self.key) {
            forms if mode.is_mirror() && !keeps_partitions => {
                (forms.unwrap_or_default(), Vec::new())
            }
            Some(forms) => (forms.clone(), forms),
            None => {
                return Err(refuse(
                    "older rows have that column hashed in a way that cannot be repeated. Erase by another column",
                ));
            }
        };
        let erasure =
            Erasure { target: target.clone(), column: column.source_name.clone(), values, is_gone };
        Ok(Plan { erasure, column, forms })
    }
}
