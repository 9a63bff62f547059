//! Which source table feeds which target.

use std::collections::{BTreeMap, BTreeSet};

use waldelta_model::{Oid, Selection, Shard, TableName, TableOptions, TableRule, Target};
use waldelta_wal_reader::{Coverage, Listed, NamePattern, Operations, Purpose};
use wildmatch::WildMatch;

/// A table's name or a glob, matched against `schema.table`. A name without a schema is in
/// `public`. SQL's double quotes may be used, and turn globbing off.
pub struct Pattern {
    text: String,
    /// Set if quotes said where the schema's name ends.
    quoted: Option<TableName>,
    glob: Option<WildMatch>,
}

fn unquote(text: &str) -> Vec<String> {
    let (mut parts, mut part, mut inside) = (Vec::new(), String::new(), false);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if inside && characters.next_if_eq(&'"').is_some() => part.push('"'),
            '"' => inside = !inside,
            '.' if !inside => parts.push(std::mem::take(&mut part)),
            other => part.push(other),
        }
    }
    parts.push(part);
    parts
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        if text.starts_with('"') || text.ends_with('"') && text.contains(".\"") {
            let mut parts = unquote(text);
            let table = parts.pop().unwrap_or_default();
            let schema = if parts.is_empty() { "public".into() } else { parts.join(".") };
            let name = TableName { schema, table };
            return Self { text: name.to_string(), quoted: Some(name), glob: None };
        }
        let text = match text {
            "*" => "*.*".to_owned(),
            _ if text.contains('.') => text.to_owned(),
            _ => format!("public.{text}"),
        };
        Self { glob: text.contains(['*', '?']).then(|| WildMatch::new(&text)), quoted: None, text }
    }

    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }

    pub fn matches(&self, name: &TableName) -> bool {
        match (&self.glob, &self.quoted) {
            (Some(glob), _) => glob.matches(&name.to_string()),
            (_, Some(quoted)) => quoted == name,
            _ => {
                let table =
                    self.text.strip_prefix(&name.schema).and_then(|rest| rest.strip_prefix('.'));
                table == Some(&name.table)
            }
        }
    }

    /// Whether a glob that matches the table takes it. What extensions and repack tools keep for themselves
    /// can hold other tables' text, past their masks. A glob that spells out an extension's schema asks for it.
    fn takes(&self, table: &Listed) -> bool {
        match table.purpose {
            Purpose::Application => true,
            Purpose::InExtensionSchema => {
                self.text.strip_prefix(&table.name.schema).is_some_and(|rest| rest.starts_with('.'))
            }
            Purpose::OfExtension | Purpose::Scratch => false,
        }
    }

    /// The names that an exact pattern can stand for, the likeliest first.
    fn names(&self) -> Vec<TableName> {
        let split = |(dot, _)| TableName {
            schema: self.text[..dot].into(),
            table: self.text[dot + 1..].into(),
        };
        self.quoted
            .clone()
            .map_or_else(|| self.text.match_indices('.').map(split).collect(), |name| vec![name])
    }

    fn for_catalog(&self) -> Vec<NamePattern> {
        if !self.is_glob() {
            return self.names().into_iter().map(NamePattern::Exact).collect();
        }
        let escaped = NamePattern::escape(&self.text);
        vec![NamePattern::Like(escaped.replace('*', "%").replace('?', "_"))]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub name: TableName,
    /// None if a table that is named exactly does not exist.
    pub oid: Option<Oid>,
    pub pages: u64,
    pub options: TableOptions,
    /// Named exactly, rather than matched by a glob.
    pub is_named: bool,
    /// Under `merge`: the tables that feed it. `name` then has the rule's glob in it, and `oid` is None.
    pub members: Vec<(Oid, TableName)>,
}

impl Wanted {
    pub fn operations(&self) -> Operations {
        Operations::of(self.options.shaping.mode)
    }

    /// Whether its target has the rows of several tables.
    pub fn is_merged(&self) -> bool {
        self.options.shaping.merge || self.options.shaping.children
    }
}

/// Where a rule sends a table.
fn target_for(rule: &TableRule, name: &TableName) -> Target {
    let filled = rule
        .options
        .shaping
        .target_template
        .as_ref()
        .and_then(|it| Target::from_template(it, name).ok());
    filled.or(rule.target.clone()).unwrap_or_else(|| Target::default_for(name))
}

#[derive(Default)]
pub struct Resolved {
    pub wanted: BTreeMap<Target, Wanted>,
    /// Tables that were left out because another has their folder.
    pub conflicts: Vec<String>,
    /// Tables that only globs match, none of which takes them.
    pub passed_over: BTreeMap<TableName, Purpose>,
}

pub struct Selector {
    rules: Vec<(Pattern, TableRule)>,
    exclude: Vec<Pattern>,
    shard: Option<Shard>,
    /// The tables that have a template's targets. No other can take those from them.
    owners: BTreeSet<TableName>,
}

impl Selector {
    pub fn new(selection: &Selection) -> Self {
        Self {
            rules: selection
                .rules
                .iter()
                .map(|rule| (Pattern::new(&rule.name), rule.clone()))
                .collect(),
            exclude: selection.exclude.iter().map(|text| Pattern::new(text)).collect(),
            shard: selection.shard,
            owners: BTreeSet::new(),
        }
    }

    /// `owners` are the tables that have targets now.
    pub fn keep_targets_for<'n>(&mut self, owners: impl Iterator<Item = &'n TableName>) {
        if self.rules.iter().any(|(_, rule)| rule.options.shaping.target_template.is_some()) {
            self.owners = owners.cloned().collect();
        }
    }

    pub fn patterns(&self) -> Vec<NamePattern> {
        self.rules.iter().flat_map(|(pattern, _)| pattern.for_catalog()).collect()
    }

    pub fn coverage(&self) -> Coverage {
        let parents = self.rules.iter().filter(|(_, rule)| rule.options.shaping.children);
        Coverage {
            selected: self.patterns(),
            parents: parents.flat_map(|(pattern, _)| pattern.for_catalog()).collect(),
            excluded: self.exclude.iter().flat_map(Pattern::for_catalog).collect(),
        }
    }

    /// The options that a table of this name would have, if it is selected.
    pub fn options_of(&self, name: &TableName) -> Option<&TableOptions> {
        let rule = self.rules.iter().find(|(pattern, _)| pattern.matches(name));
        rule.filter(|_| !self.is_excluded(name) && self.is_in_shard(name))
            .map(|(_, rule)| &rule.options)
    }

    /// The options of the rule that sends a table of this name to `target`, if one does.
    pub fn options_at(&self, target: &Target, name: &TableName) -> Option<&TableOptions> {
        let matching = self.rules.iter().filter(|(pattern, _)| pattern.matches(name));
        let (globs, exact): (Vec<_>, Vec<_>) = matching.partition(|(pattern, _)| pattern.is_glob());
        let deciding = if exact.is_empty() { &globs[..globs.len().min(1)] } else { &exact[..] };
        let leads_there = |rule: &&TableRule| *target == target_for(rule, name);
        deciding.iter().map(|(_, rule)| rule).find(leads_there).map(|rule| &rule.options)
    }

    /// Whether a table of this name would go to `target` without being named for it.
    pub fn leads_by_itself(&self, target: &Target, name: &TableName) -> bool {
        let first =
            self.rules.iter().find(|(pattern, _)| pattern.matches(name)).map(|(_, rule)| rule);
        *target == Target::default_for(name)
            || first.is_some_and(|rule| {
                rule.options.shaping.target_template.is_some() && *target == target_for(rule, name)
            })
    }

    /// The name of what a rule merges: its pattern, with what the target takes from a table's name. Rules with
    /// the same target share the first one's.
    fn merged_name(&self, rule: &TableRule, table: Option<&TableName>) -> TableName {
        let template = &rule.options.shaping.target_template;
        let is_alike = |other: &TableRule| {
            other.options.shaping.merge
                && (&other.target, &other.options.shaping.target_template)
                    == (&rule.target, template)
        };
        let first = self
            .rules
            .iter()
            .find(|(_, other)| is_alike(other))
            .and_then(|(pattern, _)| pattern.names().into_iter().next());
        let mut name = first.unwrap_or_else(|| TableName { schema: "*".into(), table: "*".into() });
        if let Some((template, table)) = template.as_ref().zip(table) {
            if template.contains("{schema}") {
                name.schema.clone_from(&table.schema);
            }
            if template.contains("{table}") {
                name.table.clone_from(&table.table);
            }
        }
        name
    }

    fn is_excluded(&self, name: &TableName) -> bool {
        self.exclude.iter().any(|pattern| pattern.matches(name))
    }

    fn is_in_shard(&self, name: &TableName) -> bool {
        self.shard.is_none_or(|shard| shard.has(name))
    }

    /// A table that is named exactly is left alone by globs, and otherwise the first glob decides.
    /// Globs do not match partitions: those belong to their root.
    pub fn resolve<'l>(&self, listed: impl IntoIterator<Item = &'l Listed>) -> Resolved {
        let (globs, exact): (Vec<_>, Vec<_>) =
            self.rules.iter().partition(|(pattern, _)| pattern.is_glob());
        let by_name: BTreeMap<&TableName, &Listed> =
            listed.into_iter().map(|table| (&table.name, table)).collect();
        let mut resolved = Resolved::default();
        let mut unnamed = by_name.clone();
        let mut add = |name: Option<&TableName>, rule: &TableRule, is_named| {
            let (table, options) = (name.and_then(|name| by_name.get(name)), rule.options.clone());
            let (oid, pages) = (table.map(|table| table.oid), table.map_or(0, |table| table.pages));
            let wanted = match name.filter(|_| !options.shaping.merge) {
                Some(name) => Wanted {
                    name: name.clone(),
                    oid,
                    pages,
                    options,
                    is_named,
                    members: Vec::new(),
                },
                None => {
                    let members = Vec::from_iter(oid.zip(name.cloned()));
                    Wanted {
                        name: self.merged_name(rule, name),
                        oid: None,
                        pages,
                        options,
                        is_named: false,
                        members,
                    }
                }
            };
            resolved.add(target_for(rule, name.unwrap_or(&wanted.name)), wanted);
        };
        // Such a target stays on record while no table matches.
        for (_, rule) in self
            .rules
            .iter()
            .filter(|(_, rule)| rule.options.shaping.merge && rule.target.is_some())
        {
            add(None, rule, false);
        }
        for (pattern, rule) in exact {
            let names = pattern.names();
            let name = names.iter().find(|name| by_name.contains_key(name)).or(names.first());
            if let Some(name) = name.filter(|name| !self.is_excluded(name)) {
                unnamed.remove(name);
                add(Some(name), rule, true);
            }
        }
        let mut unnamed = Vec::from_iter(
            unnamed
                .into_iter()
                .filter(|(name, table)| !table.is_partition && !self.is_excluded(name)),
        );
        unnamed.sort_by_key(|(name, table)| (!self.owners.contains(name), table.oid));
        let mut passed_over = BTreeMap::new();
        for (name, table) in unnamed {
            let matching = || globs.iter().filter(|(pattern, _)| pattern.matches(name));
            match matching().find(|(pattern, _)| pattern.takes(table)) {
                Some((_, rule)) => add(Some(name), rule, false),
                None => {
                    passed_over.extend(matching().next().map(|_| (name.clone(), table.purpose)))
                }
            }
        }
        resolved.passed_over = passed_over;
        // Only now, since the shards share a lake, and their targets may overlap.
        resolved.wanted.retain(|_, table| self.is_in_shard(&table.name));
        resolved
    }
}

impl Resolved {
    fn add(&mut self, target: Target, table: Wanted) {
        let joins = |known: &&mut Wanted| {
            table.options.shaping.merge
                && (&known.name, &known.options) == (&table.name, &table.options)
        };
        if let Some(known) = self.wanted.get_mut(&target).filter(joins) {
            let is_new = |member: &(Oid, TableName)| !known.members.contains(member);
            let new = Vec::from_iter(table.members.into_iter().filter(is_new));
            known.members.extend(new);
            known.pages += table.pages;
            return;
        }
        let outside =
            target.ancestors().chain([target.clone()]).find_map(|t| self.wanted.get_key_value(&t));
        let alike = self
            .wanted
            .range(&target..)
            .take_while(|(other, _)| other.as_str().starts_with(target.as_str()));
        let inside = || {
            alike
                .into_iter()
                .find(|(other, _)| other.ancestors().any(|ancestor| ancestor == target))
        };
        match outside.or_else(inside) {
            Some((taken, other)) if (taken, &other.name) == (&target, &table.name) => self.conflicts.push(format!(
                "two [[tables]] entries send {} to {target}. Make one entry of them, or give one another `target`", table.name
            )),

            Some((taken, other)) => self.conflicts.push(format!(
                "the target {target} of {} overlaps the target {taken} of {}. Give one of them another `target`",
                table.name, other.name
            )),
            None => drop(self.wanted.insert(target, table)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(rules: &[(&str, Option<&str>)], exclude: &[&str]) -> (Vec<String>, usize) {
        let rule = |&(name, target): &(&str, Option<&str>)| TableRule {
            name: name.into(),
            target: target.map(|target| target.to_owned().try_into().unwrap()),
            options: TableOptions::default(),
        };
        let (rules, exclude) =
            (rules.iter().map(rule).collect(), exclude.iter().map(|&text| text.into()).collect());
        let tables = [
            ("public", "a", Purpose::Application),
            ("public", "leaf", Purpose::Application),
            ("audit", "log", Purpose::Application),
            ("x.y", "z*", Purpose::Application),
            ("public", "spatial_ref_sys", Purpose::OfExtension),
            ("cron", "job", Purpose::InExtensionSchema),
            ("repack", "log_1", Purpose::Scratch),
        ];
        let listed = tables.map(|(schema, table, purpose)| Listed {
            oid: 1,
            name: TableName { schema: schema.into(), table: table.into() },
            is_partition: table == "leaf",
            pages: 0,
            purpose,
        });
        let resolved =
            Selector::new(&Selection { rules, exclude, ..Default::default() }).resolve(&listed);
        (
            resolved
                .wanted
                .iter()
                .map(|(target, table)| format!("{}>{target}", table.name))
                .collect(),
            resolved.conflicts.len(),
        )
    }

    #[test]
    fn rules_give_each_table_its_targets() {
        assert_eq!(
            resolve(&[("*", None)], &["x*.*"]).0,
            ["audit.log>audit/log", "public.a>public/a"]
        );
        assert_eq!(
            resolve(&[("public.*", None), ("a", Some("m")), ("a", Some("n"))], &[]).0,
            ["public.a>m", "public.a>n"]
        );
        assert_eq!(
            resolve(&[("\"x.y\".\"z*\"", Some("z")), ("gone", None)], &[]).0,
            ["public.gone>public/gone", "x.y.z*>z"]
        );
    }

    #[test]
    fn tables_of_extensions_are_taken_only_when_they_are_asked_for() {
        let rules = [("c*.*", None), ("repack.*", None), ("public.s*", None)];
        assert_eq!(resolve(&rules, &[]).0, [""; 0]);
        assert_eq!(
            resolve(&[("cron.*", None), ("spatial_ref_sys", None)], &[]).0,
            ["cron.job>cron/job", "public.spatial_ref_sys>public/spatial_ref_sys"]
        );
    }

    #[test]
    fn a_target_cannot_be_in_another() {
        assert_eq!(
            resolve(&[("audit.log", Some("public")), ("public.*", None)], &[]),
            (vec!["audit.log>public".into()], 1)
        );
        assert_eq!(resolve(&[("a", None), ("audit.log", Some("public"))], &[]).1, 1);
    }
}
