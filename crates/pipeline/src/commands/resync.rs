//! `resync`: asks the writer for rebuilds, and refuses those that it would not carry out.

use waldelta_model::{Mode, Selection, TableOptions, Target};
use waldelta_state::{Ask, Checkpoint, ColumnRange, Status, TargetRecord};
use waldelta_writer::{Destination, WriterError, stored_mode};

use super::{choose, is_replicated, pass_over_kept_rows};
use crate::{Error, Pipeline};
use waldelta_replication::range_of;
use waldelta_replication::runtime::blocking;
use waldelta_replication::selection::Selector;

/// Whether this is the selection that a command has with no configuration file.
fn is_default(selection: &Selection) -> bool {
    matches!(&selection.rules[..], [rule] if rule.name == "*.*" && rule.options == TableOptions::default())
}

impl Pipeline {
    /// Asks for these tables, or with None all, to be rebuilt, or only a range of them. Returns their targets.
    /// If the settings say nothing of tables, it goes by the modes that the writer last had.
    pub async fn resync(
        &self,
        names: Option<&[String]>,
        range: Option<&ColumnRange>,
        discard_history: bool,
    ) -> Result<Vec<Target>, Error> {
        match is_default(&self.context.settings.selection) {
            true => {
                let checkpoint = self.stored().await?;
                self.resync_under(&checkpoint, &checkpoint.selection, names, range, discard_history)
                    .await
            }
            false => self.resync_as_configured(names, range, discard_history).await,
        }
    }

    /// As [`Pipeline::resync`], for settings that are known to be the writer's.
    pub async fn resync_as_configured(
        &self,
        names: Option<&[String]>,
        range: Option<&ColumnRange>,
        discard_history: bool,
    ) -> Result<Vec<Target>, Error> {
        let (checkpoint, selection) = (self.stored().await?, &self.context.settings.selection);
        self.resync_under(&checkpoint, selection, names, range, discard_history).await
    }

    async fn resync_under(
        &self,
        checkpoint: &Checkpoint,
        selection: &Selection,
        names: Option<&[String]>,
        range: Option<&ColumnRange>,
        discard_history: bool,
    ) -> Result<Vec<Target>, Error> {
        let mut chosen = choose(checkpoint, names.unwrap_or_default(), is_replicated)?;
        if names.is_none() && range.is_none() && !discard_history {
            pass_over_kept_rows(checkpoint, &mut chosen);
        }
        let (selector, mut targets) = (Selector::new(selection), Vec::new());
        for (target, record) in chosen.iter().filter_map(|t| checkpoint.targets.get_key_value(t)) {
            let options = selector.options_at(target, &record.name);
            if let Some(wanted) =
                options.map(|options| options.shaping.mode).filter(|_| !discard_history)
                && let Some(stored) = self.mode_in_lake(checkpoint, target, record).await
                && stored.retains()
                && stored != wanted
            {
                let reason =
                    WriterError::WouldDiscard { stored: stored.name(), wanted: wanted.name() };
                // `--all` is also how a gap is crossed, so one refused table must not block it.
                if names.is_some() {
                    return Err(Error::InvalidSelection(format!("{target}: {reason}")));
                }
                tracing::warn!(target = target.as_str(), %reason, "passed over");
                continue;
            }
            if let Status::Skipped { reason } = &record.status {
                tracing::warn!(
                    target = target.as_str(),
                    reason,
                    "it is not rebuilt while it is skipped"
                );
            }
            targets.push(target.clone());
        }
        let asks = match (names, range) {
            (_, Some(range)) => {
                let ask = |target| self.ask_for_range(checkpoint, target, range);
                targets.iter().map(ask).collect::<Result<_, _>>()?
            }
            (Some(_), None) if discard_history => vec![Ask::Discard { targets: targets.clone() }],
            (None, None) if discard_history => {
                vec![Ask::Discard { targets: targets.clone() }, Ask::ResyncAll]
            }
            (Some(_), None) => vec![Ask::Resync { targets: targets.clone(), is_repair: false }],
            (None, None) => vec![Ask::ResyncAll],
        };
        self.request(asks).await?;
        Ok(targets)
    }

    /// None if there is no Delta table, or it cannot be read. The rebuild then reports that.
    async fn mode_in_lake(
        &self,
        checkpoint: &Checkpoint,
        target: &Target,
        record: &TargetRecord,
    ) -> Option<Mode> {
        if let Some(covered) = record.last_known() {
            return Some(covered.shaping.mode);
        }
        let destination =
            Destination::new(self.context.owner(checkpoint), &self.context.lake, target);
        blocking(move || stored_mode(&destination)).await.ok().flatten()
    }

    fn ask_for_range(
        &self,
        checkpoint: &Checkpoint,
        target: &Target,
        range: &ColumnRange,
    ) -> Result<Ask, Error> {
        let invalid = |reason: String| Error::InvalidSelection(format!("{target}: {reason}"));
        match checkpoint.targets.get(target).map(|record| &record.status) {
            Some(Status::Streaming(covered)) => {
                let options =
                    TableOptions { shaping: covered.shaping.clone(), ..Default::default() };
                let shape =
                    self.context.settings.shape(&covered.definition, &options).map_err(invalid)?;
                range_of(&covered.definition, &shape, range).map_err(invalid)?;
            }
            Some(Status::Copying { .. }) => {}
            _ => {
                return Err(invalid(
                    "--range needs a table that is replicated. Resync all of it".into(),
                ));
            }
        }
        Ok(Ask::ResyncRange { target: target.clone(), range: range.clone() })
    }
}
