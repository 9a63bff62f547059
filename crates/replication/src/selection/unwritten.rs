//! Targets that are no longer written. Their Delta tables stay in the lake and can still be read, so
//! nothing but a word from us tells a user that they have gone stale.

use std::collections::BTreeMap;

use waldelta_model::{TableName, Target};
use waldelta_state::{Checkpoint, Unwritten};
use waldelta_wal_reader::Purpose;
use waldelta_writer::{Destination, has_version};

use super::{Resolved, Selector};
use crate::context::Context;
use crate::runtime::blocking;

/// A target that the checkpoint has, and the configuration does not.
pub struct Departure {
    pub target: Target,
    pub record: Unwritten,
    /// Whether the configuration still selects its table, so that the user may not have meant this.
    /// Only such a target stays in the checkpoint, and `check` goes on warning of it.
    pub is_surprise: bool,
}

/// None if the table is selected, and has merely vanished from the source.
fn reason(
    target: &Target,
    name: &TableName,
    selector: &Selector,
    resolved: &Resolved,
) -> Option<(String, bool)> {
    if resolved.passed_over.get(name) == Some(&Purpose::Scratch) {
        let reason = format!(
            "{target} is no longer written, since it is a repack tool's copy of another table, without that table's masks. {}",
            Unwritten::advice(target)
        );
        return Some((reason, true));
    }
    let keep = format!(
        "To keep it, add a [[tables]] entry with name = {:?} and target = \"{target}\". Otherwise {}",
        name.to_string(),
        Unwritten::advice(target)
    );
    let others = resolved.wanted.iter().filter(|(_, wanted)| wanted.name == *name);
    let others = Vec::from_iter(others.map(|(other, _)| other.as_str()));
    let (cause, is_surprise) = match selector.options_of(name) {
        None => ("the configuration no longer selects its table".into(), false),
        Some(_) if !others.is_empty() => {
            (format!("{name} now goes to {}", others.join(" and ")), true)
        }
        Some(_) if resolved.passed_over.contains_key(name) => {
            ("globs pass over the tables of extensions".into(), true)
        }
        Some(_) if selector.leads_by_itself(target, name) => return None,
        Some(_) => ("no [[tables]] entry has that target".into(), true),
    };
    Some((format!("{target} is no longer written, since {cause}. {keep}"), is_surprise))
}

/// Those that are on record as unwritten, and those that this configuration adds.
pub fn departures(
    checkpoint: &Checkpoint,
    selector: &Selector,
    resolved: &Resolved,
) -> Vec<Departure> {
    let known = checkpoint.unwritten.iter().map(|(target, record)| Departure {
        target: target.clone(),
        record: record.clone(),
        is_surprise: true,
    });
    let new = checkpoint.targets.iter().filter(|(target, _)| !resolved.wanted.contains_key(target));
    let new = new.filter_map(|(target, record)| {
        let (name, version) = (record.name.clone(), record.version?);
        let (reason, is_surprise) = reason(target, &name, selector, resolved)?;
        Some(Departure {
            target: target.clone(),
            record: Unwritten { name, version, reason },
            is_surprise,
        })
    });
    known.filter(|known| !resolved.wanted.contains_key(&known.target)).chain(new).collect()
}

/// Leaves out the targets whose folders have been deleted.
pub async fn still_in_lake(
    context: &Context,
    checkpoint: &Checkpoint,
    targets: impl IntoIterator<Item = (Target, Unwritten)>,
) -> BTreeMap<Target, Unwritten> {
    let mut kept = BTreeMap::new();
    for (target, record) in targets {
        let destination = Destination::new(context.owner(checkpoint), &context.lake, &target);
        let version = record.version;
        if blocking(move || has_version(&destination, version)).await.unwrap_or(true) {
            kept.insert(target, record);
        }
    }
    kept
}
