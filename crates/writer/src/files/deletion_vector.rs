//! Deletion vectors, as the Delta protocol's "Deletion Vector Format" defines them.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use roaring::{RoaringBitmap, RoaringTreemap};
use uuid::Uuid;

use crate::destination::{Destination, Reservation};
use crate::error::WriterError;
use crate::log::{Descriptor, vector_file_name};
use crate::threads::block_on;

const FILE_FORMAT: u8 = 1;
const PORTABLE_ROARING: u32 = 1_681_511_377;

impl Descriptor {
    /// `framed` is the vector with its size before it and its checksum after it.
    fn decode_framed(&self, framed: &[u8]) -> Option<RoaringBitmap> {
        let (data, checksum) = framed.get(4..)?.split_last_chunk()?;
        self.decode(data).filter(|_| crc32fast::hash(data) == u32::from_be_bytes(*checksum))
    }

    fn decode(&self, data: &[u8]) -> Option<RoaringBitmap> {
        let rows =
            RoaringTreemap::deserialize_from(data.strip_prefix(&PORTABLE_ROARING.to_le_bytes())?);
        let rows = rows.ok()?;
        let low = rows.bitmaps().find(|(high, _)| *high == 0).map(|(_, low)| low.clone());
        Some(low.unwrap_or_default()).filter(|low| low.len() == self.cardinality)
    }
}

/// The vectors of one commit, which share a file.
pub(crate) struct VectorFile {
    id: Uuid,
    bytes: Vec<u8>,
}

impl VectorFile {
    pub(crate) fn new() -> Self {
        Self { id: Uuid::new_v4(), bytes: vec![FILE_FORMAT] }
    }

    pub(crate) fn push(&mut self, deleted: &RoaringBitmap) -> Result<Descriptor, WriterError> {
        let mut data = PORTABLE_ROARING.to_le_bytes().to_vec();
        let rows = RoaringTreemap::from_bitmaps([(0, deleted.clone())]);
        rows.serialize_into(&mut data).map_err(WriterError::damaged)?;
        let descriptor = Descriptor {
            storage_type: "u".into(),
            path_or_inline_dv: z85::encode(self.id.as_bytes()),
            offset: Some(self.bytes.len() as u32),
            size_in_bytes: data.len() as u32,
            cardinality: deleted.len(),
        };
        self.bytes.extend(descriptor.size_in_bytes.to_be_bytes());
        self.bytes.extend(&data);
        self.bytes.extend(crc32fast::hash(&data).to_be_bytes());
        Ok(descriptor)
    }

    /// Writes nothing if there is no vector.
    pub(crate) fn write(self, destination: &Destination) -> Result<Reservation, WriterError> {
        let reservation = destination.reserve(vector_file_name(self.id));
        if self.bytes.len() > 1 {
            block_on(destination.folder.put(&reservation.name, self.bytes.into()))?;
        }
        Ok(reservation)
    }
}

/// The deleted rows that each descriptor stands for.
pub(crate) fn read(
    destination: &Destination,
    descriptors: &[Option<&Descriptor>],
) -> Result<Vec<RoaringBitmap>, WriterError> {
    let unreadable = |descriptor: &Descriptor| {
        let name = descriptor.file().unwrap_or_else(|| descriptor.path_or_inline_dv.clone());
        WriterError::damaged(format!("cannot decode the deletion vector in {name}"))
    };
    let mut vectors = vec![RoaringBitmap::new(); descriptors.len()];
    let mut by_file: BTreeMap<String, Vec<(usize, &Descriptor)>> = BTreeMap::new();
    for (position, descriptor) in descriptors.iter().enumerate() {
        let Some(descriptor) = descriptor else { continue };
        if let Some(file) = descriptor.file() {
            by_file.entry(file).or_default().push((position, descriptor));
        } else {
            let inline = z85::decode(&descriptor.path_or_inline_dv).ok();
            let decoded = inline.and_then(|data| descriptor.decode(&data));
            vectors[position] = decoded.ok_or_else(|| unreadable(descriptor))?;
        }
    }
    let fetches = by_file.iter().map(|(file, wanted)| async move {
        let bytes = destination.folder.get(file).await?;
        let bytes = bytes.ok_or_else(|| WriterError::damaged(format!("{file} does not exist")))?;
        let decode = |&(position, descriptor): &(usize, &Descriptor)| {
            let start = descriptor.offset.unwrap_or(1) as usize;
            let framed = bytes.get(start..start + descriptor.size_in_bytes as usize + 8);
            let decoded = framed.and_then(|framed| descriptor.decode_framed(framed));
            Ok((position, decoded.ok_or_else(|| unreadable(descriptor))?))
        };
        wanted.iter().map(decode).collect::<Result<Vec<_>, WriterError>>()
    });
    let fetched: Vec<_> = block_on(stream::iter(fetches).buffer_unordered(8).try_collect())?;
    for (position, vector) in fetched.into_iter().flatten() {
        vectors[position] = vector;
    }
    Ok(vectors)
}
