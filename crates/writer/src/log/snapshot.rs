//! Replays the log up to one version.

use deltalake::DeltaTableError;
use waldelta_model::{Lsn, Mode};

use super::actions::{Add, Descriptor};
use super::definition::Definition;
use super::names::{CHANGE_FOLDER, folder, is_data_file_name, is_vector_file_name};
use super::position::Position;
use super::properties::TableProperties;
use super::{convert, load, properties, unreadable};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::threads::block_on;

/// The table at one version.
pub(crate) struct Snapshot {
    pub(crate) version: u64,
    pub(crate) definition: Definition,
    /// Empty if the table has no commit of our name and epoch.
    pub(crate) position: Position,
    pub(crate) properties: TableProperties,
    /// The data files, each with its number of rows if its statistics have that.
    pub(crate) files: Vec<(Add, Option<usize>)>,
}

impl Snapshot {
    /// The newest version, unless one is given. None if there is no log.
    pub(crate) fn load(
        destination: &Destination,
        version: Option<u64>,
    ) -> Result<Option<Snapshot>, WriterError> {
        // A vacuum may delete the checkpoint or the commits that a replay has just listed. It leaves a newer
        // checkpoint, so an error counts only if the log started with the same file before the replay and after it.
        let mut start = None;
        loop {
            let error = match block_on(Self::read(destination, version)) {
                Ok(snapshot) => return Ok(Some(snapshot)),
                Err(error) => error,
            };
            let listed = block_on(folder(destination).list())?.into_iter();
            match listed.filter(|entry| !entry.is_unfinished()).map(|entry| entry.name).min() {
                None => return Ok(None),
                first if first == start => return Err(unreadable(destination, &error)),
                first => start = first,
            }
        }
    }

    async fn read(destination: &Destination, at: Option<u64>) -> Result<Snapshot, DeltaTableError> {
        let table = load(destination, at).await?;
        let state = table.snapshot()?;
        let log_store = table.log_store();
        let mut files = Vec::new();
        for file in state.log_data().iter() {
            // Only the action's serialised form has the path as the log spells it.
            let logged = serde_json::to_value(file.remove_action(true))?;
            let path = logged["path"].as_str().unwrap_or_default().to_owned();
            let mut add =
                Add::new(path, file.size() as u64, file.modification_time(), file.stats());
            add.partition_values = file.partition_values_map().into_iter().collect();
            let vector = file.deletion_vector_descriptor();
            add.deletion_vector =
                vector.map(|vector| convert::<Descriptor>(&vector)).transpose()?;
            files.push((add, file.num_records()));
        }
        let (protocol, metadata) = (convert(state.protocol())?, convert(state.metadata())?);
        let definition = Definition { protocol, metadata };
        let position = Position::read(&table, &definition, destination).await?;
        let mut properties =
            TableProperties::from_configuration(&definition.metadata.configuration);
        if definition.mode() == Mode::Append {
            properties.watermark = state
                .transaction_version(&log_store, properties::WATERMARK)
                .await?
                .filter(|&time| time > i64::MIN);
            properties.late_rows =
                state.transaction_version(&log_store, properties::LATE_ROWS).await?.unwrap_or(0)
                    as u64;
        }
        if definition.has_rescued() {
            let count = state.transaction_version(&log_store, properties::RESCUED_VALUES).await?;
            properties.rescued_values = count.unwrap_or(0) as u64;
        }
        Ok(Snapshot { version: state.version(), definition, properties, position, files })
    }

    /// As [`Snapshot::load`], for a writer: refuses a folder that is somebody else's.
    pub(crate) fn load_own(destination: &Destination) -> Result<Option<Snapshot>, WriterError> {
        if let Some(snapshot) = Self::load(destination, None)? {
            snapshot.definition.check_writable(destination)?;
            return Ok(Some(snapshot));
        }
        let (files, folders) = block_on(destination.folder.list_all())?;
        let ours = |name: &str| is_data_file_name(name) || is_vector_file_name(name);
        let only_ours = files.iter().all(|file| file.name.starts_with('.') || ours(&file.name));
        if only_ours && folders.iter().all(|name| name == "_delta_log" || name == CHANGE_FOLDER) {
            return Ok(None);
        }
        Err(WriterError::ForeignFolder { location: destination.folder.location().to_owned() })
    }
}

/// Succeeds if the folder is empty, or holds a table that this pipeline wrote and can write to.
pub fn check_ownership(destination: &Destination) -> Result<(), WriterError> {
    Snapshot::load_own(destination).map(drop)
}

/// The LSN in the table's newest version, if it has one.
pub fn stored_position(destination: &Destination) -> Result<Option<Lsn>, WriterError> {
    Ok(Snapshot::load(destination, None)?.and_then(|snapshot| snapshot.position.lsn()))
}

/// The mode of the table's newest version, if it has one.
pub fn stored_mode(destination: &Destination) -> Result<Option<Mode>, WriterError> {
    Ok(Snapshot::load(destination, None)?.map(|snapshot| snapshot.definition.mode()))
}
