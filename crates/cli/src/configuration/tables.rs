//! Which tables are replicated, and how each one's options combine with `[defaults]`.

use waldelta_model::{
    Dedupe, Mask, Mode, PartitionBy, Selection, Shaping, TableName, TableOptions, TableRule, Target,
};
use waldelta_pipeline::MaskKey;

use super::ConfigError;
use super::keys::{self, Root, Table};
use super::values::{Names, NonEmpty, OneOf, duration};

const MOST_ENTRIES: usize = 20_000;

// The modes that have a use for each of these options.
const SOFT_DELETE_MODES: &[Mode] = &[Mode::Mirror];
const SYNC_COLUMNS_MODES: &[Mode] = &[Mode::Mirror, Mode::Append];
const KEEP_MODES: &[Mode] = &[Mode::Changelog, Mode::History];
const DEDUPE_MODES: &[Mode] = &[Mode::Append];

pub(super) fn selection(root: &Root, key: Option<&MaskKey>) -> Result<Selection, ConfigError> {
    let defaults = Section { name: "defaults", keys: &root.defaults };
    if root.defaults.merge.is_some() {
        return Err(
            defaults.invalid("merge", "it is for an entry of [[tables]], with its `target`")
        );
    }
    // Mistakes in the defaults are reported even if every table overrides them.
    let default_options = Layers { own: defaults, defaults }.options(key)?;
    if root.tables.len() > MOST_ENTRIES {
        let problem = format!(
            "there are {} entries, and the limit is {MOST_ENTRIES}. A glob selects many tables at once",
            root.tables.len()
        );
        return Err(ConfigError::invalid("tables", problem));
    }
    let mut rules = Vec::new();
    for keys in &root.tables {
        rules.push(Layers { own: Section { name: "tables", keys }, defaults }.rule(key)?);
    }
    if rules.is_empty() {
        rules.push(TableRule { name: "*.*".into(), target: None, options: default_options });
    }
    Ok(Selection {
        rules,
        exclude: root.exclude.0.clone(),
        new_tables: root.new_tables.0,
        shard: root.shard.map(|share| share.0),
    })
}

/// The options of a section to which `[defaults]` does not apply.
pub(super) fn options_alone(
    name: &'static str,
    keys: &Table,
    key: Option<&MaskKey>,
) -> Result<TableOptions, ConfigError> {
    let own = Section { name, keys };
    Layers { own, defaults: own }.options(key)
}

/// `[defaults]` or an entry of `[[tables]]`, with the name that its errors start with.
#[derive(Clone, Copy)]
struct Section<'a> {
    name: &'static str,
    keys: &'a Table,
}

impl Section<'_> {
    fn invalid(self, key: &str, problem: impl ToString) -> ConfigError {
        ConfigError::invalid(format!("{}.{key}", self.name), problem)
    }

    /// Refuses an option that is switched on in this very section, and that `mode` has no use for.
    fn check_fits(self, mode: Mode) -> Result<(), ConfigError> {
        let is_false = |text: &String| matches!(text.clone().try_into(), Ok(OneOf(false)));
        for (option, is_on, modes) in [
            ("keep", self.keys.keep.as_ref().is_some_and(|keep| !is_false(keep)), KEEP_MODES),
            ("soft_delete", self.keys.soft_delete == Some(true), SOFT_DELETE_MODES),
            ("sync_columns", self.keys.sync_columns == Some(true), SYNC_COLUMNS_MODES),
            ("dedupe", self.keys.dedupe.is_some(), DEDUPE_MODES),
        ] {
            if is_on && !modes.contains(&mode) {
                let names: Vec<_> = modes.iter().map(|mode| format!("{:?}", mode.name())).collect();
                let (names, mode) = (names.join(" or "), mode.name());
                let problem = format!("it is for mode {names}, and the mode is {mode:?}");
                return Err(self.invalid(option, problem));
            }
        }
        Ok(())
    }

    fn milliseconds(self, key: &str, text: &str) -> Result<u64, ConfigError> {
        let length = duration(text.trim()).map_err(|problem| self.invalid(key, problem))?;
        match length.as_millis() as u64 {
            0 => Err(self.invalid(key, "it must be longer than nothing")),
            milliseconds => Ok(milliseconds),
        }
    }

    fn dedupe(self, dedupe: &keys::Dedupe) -> Result<Dedupe, ConfigError> {
        let missing = |key| {
            let example = r#"{ key = ["event_id"], time = "created_at", lookback = "3d" }"#;
            self.invalid(key, format!("it is missing. Write dedupe = {example}"))
        };
        if dedupe.key.0.is_empty() {
            return Err(missing("dedupe.key"));
        }
        let time = dedupe.time.clone().ok_or_else(|| missing("dedupe.time"))?;
        let time =
            NonEmpty::try_from(time).map_err(|problem| self.invalid("dedupe.time", problem))?;
        let lookback = dedupe.lookback.as_ref().ok_or_else(|| missing("dedupe.lookback"))?;
        let lookback_ms = self.milliseconds("dedupe.lookback", lookback)?;
        Ok(Dedupe { key: dedupe.key.0.clone(), time: time.0, lookback_ms })
    }
}

/// A table's own section on top of the defaults. `types` and `mask` add to the defaults', and each
/// other option replaces its default.
struct Layers<'a> {
    own: Section<'a>,
    defaults: Section<'a>,
}

impl<'a> Layers<'a> {
    /// An option's value, and the section that gave it.
    fn find<T>(&self, option: fn(&Table) -> &Option<T>) -> Option<(&'a T, Section<'a>)> {
        let in_section = |section: Section<'a>| Some((option(section.keys).as_ref()?, section));
        in_section(self.own).or_else(|| in_section(self.defaults))
    }

    fn get<T>(&self, option: fn(&Table) -> &Option<T>) -> Option<&'a T> {
        self.find(option).map(|(value, _)| value)
    }

    fn is_on(&self, option: fn(&Table) -> &Option<bool>) -> bool {
        self.get(option) == Some(&true)
    }

    fn choice<T: Copy + Default>(&self, option: fn(&Table) -> &Option<OneOf<T>>) -> T {
        self.get(option).map(|choice| choice.0).unwrap_or_default()
    }

    fn names(&self, option: fn(&Table) -> &Option<Names>) -> Vec<String> {
        self.get(option).map(|names| names.0.clone()).unwrap_or_default()
    }

    fn rule(&self, key: Option<&MaskKey>) -> Result<TableRule, ConfigError> {
        let Some(name) = self.own.keys.name.clone().filter(|name| !name.is_empty()) else {
            let problem = "each [[tables]] needs one, such as \"public.orders\"";
            return Err(self.own.invalid("name", problem));
        };
        let (mut options, path) =
            (self.options(key)?, self.own.keys.target.as_deref().map(str::trim));
        let template = path.filter(|path| path.contains("{schema}") || path.contains("{table}"));
        let example = TableName { schema: "schema".into(), table: "table".into() };
        let target = path.map(|path| Target::from_template(path, &example));
        let target = target.transpose().map_err(|problem| self.own.invalid("target", problem))?;
        let is_glob = name.contains(['*', '?']) && !name.contains('"');
        options.shaping.merge = self.own.keys.merge == Some(true);
        if options.shaping.merge && target.is_none() {
            return Err(self.own.invalid(
                "merge",
                "it needs a `target`, such as \"all/invoices\" or \"all/{table}\"",
            ));
        }
        if target.is_some() && is_glob && template.is_none() && !options.shaping.merge {
            let problem = format!(
                "a target holds one table, and {name:?} is a glob. Set merge = true, or put {{schema}} and {{table}} in the target"
            );
            return Err(self.own.invalid("target", problem));
        }
        options.shaping.target_template = template.map(Into::into);
        Ok(TableRule { name, target: target.filter(|_| template.is_none()), options })
    }

    fn options(&self, key: Option<&MaskKey>) -> Result<TableOptions, ConfigError> {
        let mode = self.choice(|table| &table.mode);
        // Defaults that name no mode may hold options for the tables of any mode.
        if self.own.keys.name.is_some() || self.own.keys.mode.is_some() {
            self.own.check_fits(mode)?;
        }
        let keep_ms = match self.find(|table| &table.keep) {
            Some((keep, section)) if KEEP_MODES.contains(&mode) => {
                Some(section.milliseconds("keep", keep)?)
            }
            _ => None,
        };
        Ok(TableOptions {
            shaping: self.shaping(mode, key)?,
            cluster_by: self.names(|table| &table.cluster_by),
            on_schema_change: self.choice(|table| &table.on_schema_change),
            on_partition_drop: self.choice(|table| &table.on_partition_drop),
            keep_ms,
            paused: self.is_on(|table| &table.paused),
        })
    }

    fn shaping(&self, mode: Mode, key: Option<&MaskKey>) -> Result<Shaping, ConfigError> {
        let soft_delete =
            self.is_on(|table| &table.soft_delete) && SOFT_DELETE_MODES.contains(&mode);
        let dedupe = match self.find(|table| &table.dedupe) {
            Some((dedupe, section)) if DEDUPE_MODES.contains(&mode) => {
                Some(section.dedupe(dedupe)?)
            }
            _ => None,
        };
        let partition_by = self.names(|table| &table.partition_by);
        let mut shaping = Shaping {
            mode: if soft_delete { Mode::SoftDelete } else { mode },
            sync_columns: self.is_on(|table| &table.sync_columns)
                && SYNC_COLUMNS_MODES.contains(&mode),
            dedupe,
            numeric: self.get(|table| &table.numeric).map(|numeric| numeric.0),
            columns: self.names(|table| &table.columns).into_iter().collect(),
            exclude_columns: self.names(|table| &table.exclude_columns).into_iter().collect(),
            filter: self.get(|table| &table.filter).map(|filter| filter.0.clone()),
            partition_by: partition_by.iter().map(|text| PartitionBy::parse(text)).collect(),
            copy_on_write: self.get(|table| &table.deletion_vectors) == Some(&false),
            children: self.is_on(|table| &table.children),
            change_feed: self.is_on(|table| &table.change_feed),
            ..Shaping::default()
        };
        for table in [self.defaults.keys, self.own.keys] {
            shaping.types.extend(table.types.clone());
            shaping.mask.extend(table.mask.iter().map(|(column, mask)| (column.clone(), mask.0)));
        }
        if !shaping.columns.is_empty() && !shaping.exclude_columns.is_empty() {
            return Err(self.own.invalid("exclude_columns", "give either this or `columns`"));
        }
        if shaping.mask.values().any(|&mask| mask == Mask::Hash) {
            let problem = "\"hash\" needs a secret key: set mask_key_file";
            shaping.mask_key = Some(key.ok_or_else(|| self.own.invalid("mask", problem))?.name());
        }
        Ok(shaping)
    }
}
