//! How far a table has read each of its inputs, and how its commits record that.
//!
//! Each input has a `txn` action in every commit, so the position is atomic with the rows. A `txn`
//! action can only be looked up by its appId, so a table property lists the inputs. A table whose
//! only input is an LSN does without that property.

use std::collections::BTreeMap;

use deltalake::{DeltaTable, DeltaTableError};
use waldelta_model::Lsn;

use super::actions::Action;
use super::commits::Commit;
use super::definition::Definition;
use crate::destination::{Destination, Owner};

const INPUTS_PROPERTY: &str = "waldelta.inputs";
/// The name of the input whose offset is an LSN.
const LSN_INPUT: &str = "";

/// An offset for each of a table's inputs, such as a Kafka partition's offset or an input table's
/// version. The source names its inputs. An LSN is the offset of the input with the empty name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position(BTreeMap<String, u64>);

impl From<Lsn> for Position {
    fn from(lsn: Lsn) -> Self {
        Self::from_iter([(LSN_INPUT, lsn.0)])
    }
}

impl<Name: Into<String>> FromIterator<(Name, u64)> for Position {
    fn from_iter<I: IntoIterator<Item = (Name, u64)>>(offsets: I) -> Self {
        Self(offsets.into_iter().map(|(input, offset)| (input.into(), offset)).collect())
    }
}

fn app_id(owner: &Owner, input: &str) -> String {
    let (name, epoch) = (&owner.name, owner.lineage.epoch);
    match input {
        LSN_INPUT => format!("{name}-{epoch}"),
        _ => format!("{name}-{epoch}/{input}"),
    }
}

impl Position {
    /// None if the table has read nothing of this input.
    pub fn offset(&self, input: &str) -> Option<u64> {
        self.0.get(input).copied()
    }

    /// Each input with its offset, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(input, &offset)| (input.as_str(), offset))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn lsn(&self) -> Option<Lsn> {
        self.offset(LSN_INPUT).map(Lsn)
    }

    /// If `next` has an input at a lower offset, a sentence that says so.
    pub(crate) fn step_back_to(&self, next: &Self) -> Option<String> {
        next.iter().find_map(|(input, to)| {
            let at = self.offset(input).filter(|&at| at > to)?;
            Some(match input {
                LSN_INPUT => format!("it is at {}, past the source's {}", Lsn(at), Lsn(to)),
                _ => format!("it is at offset {at} of {input:?}, past the source's {to}"),
            })
        })
    }

    /// The offsets of `next`, and this position's for the inputs that `next` leaves out.
    pub(crate) fn advanced_to(&self, next: &Self) -> Self {
        self.iter().chain(next.iter()).collect()
    }

    pub(crate) fn actions(&self, owner: &Owner) -> impl Iterator<Item = Action> {
        self.iter().map(|(input, offset)| Action::Txn {
            app_id: app_id(owner, input),
            version: offset as i64,
        })
    }

    /// Empty if the table has no commit of this owner's epoch.
    pub(super) async fn read(
        table: &DeltaTable,
        definition: &Definition,
        destination: &Destination,
    ) -> Result<Self, DeltaTableError> {
        let (state, log_store, owner) = (table.snapshot()?, table.log_store(), &destination.owner);
        let (inputs, mut offsets) = (definition.inputs()?, BTreeMap::new());
        // Each lookup replays the log, so several offsets are taken from the newest commit, if that is ours.
        if inputs.len() > 1
            && let Ok(Some(newest)) = Commit::read(destination, state.version()).await
            && newest.provenance.is_some_and(|own| own.lineage == owner.lineage)
        {
            offsets = newest.offsets;
        }
        for input in inputs {
            if offsets.contains_key(&input) {
                continue;
            }
            if let Some(offset) =
                state.transaction_version(&log_store, app_id(owner, &input)).await?
            {
                offsets.insert(input, offset as u64);
            }
        }
        Ok(Self(offsets))
    }
}

impl Definition {
    fn inputs(&self) -> serde_json::Result<Vec<String>> {
        match self.metadata.configuration.get(INPUTS_PROPERTY) {
            Some(names) => serde_json::from_str(names),
            None => Ok(vec![LSN_INPUT.into()]),
        }
    }

    pub(crate) fn list_inputs(&mut self, position: &Position) {
        let inputs = Vec::from_iter(position.iter().map(|(input, _)| input));
        let properties = &mut self.metadata.configuration;
        if inputs == [LSN_INPUT] {
            properties.remove(INPUTS_PROPERTY);
        } else {
            properties.insert(INPUTS_PROPERTY.into(), serde_json::json!(inputs).to_string());
        }
    }
}
