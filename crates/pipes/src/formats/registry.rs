//! Avro messages in Confluent's framing, whose schemas a registry has.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arrow_avro::reader::{Decoder, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use deltalake::arrow::array::RecordBatch;
use deltalake::arrow::error::ArrowError;
use foldhash::HashMap;
use reqwest::{Client, StatusCode};

use super::columnar::guarded;
use crate::error::{Error, Result};
use crate::shape::CHUNK_RECORDS;

const MOST_SCHEMAS: usize = 1000;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// The registry's own code, which a wrong URL would not give.
const NO_SUCH_SCHEMA: u64 = 40403;

pub(crate) fn schema_id(message: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*message.strip_prefix(&[0])?.first_chunk()?))
}

/// What the registry has answered. None is for an id that it lacks.
pub(crate) type Schemas = HashMap<u32, Option<Arc<str>>>;

pub(crate) struct Registry {
    url: String,
    client: Client,
    known: Schemas,
}

fn unavailable(error: reqwest::Error) -> Error {
    let reason = waldelta_model::error_chain(&error.without_url());
    Error::Unavailable(format!(
        "cannot ask the schema registry: {reason}. Check kafka.schema_registry"
    ))
}

fn decoder(id: u32, schema: &str) -> Result<Decoder, ArrowError> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    store.set(Fingerprint::Id(id), AvroSchema::new(schema.into()))?;
    ReaderBuilder::new()
        .with_batch_size(2 * CHUNK_RECORDS)
        .with_writer_schema_store(store)
        .build_decoder()
}

impl Registry {
    pub(crate) fn new(url: &str) -> Result<Self> {
        let client = Client::builder().timeout(ANSWER_WITHIN).build().map_err(unavailable)?;
        Ok(Self { url: url.trim_end_matches('/').into(), client, known: Schemas::default() })
    }

    async fn fetch(&self, id: u32) -> Result<Option<Arc<str>>> {
        let response = self
            .client
            .get(format!("{}/schemas/ids/{id}", self.url))
            .send()
            .await
            .map_err(unavailable)?;
        let status = response.status();
        let body: serde_json::Value =
            serde_json::from_slice(&response.bytes().await.map_err(unavailable)?)
                .unwrap_or_default();
        match (status, body["schema"].as_str()) {
            (StatusCode::OK, Some(schema)) => Ok(Some(schema.into())),
            (StatusCode::NOT_FOUND, _) if body["error_code"] == NO_SUCH_SCHEMA => Ok(None),
            _ => Err(Error::Unavailable(format!(
                "the schema registry gave no schema, with {status}. Check kafka.schema_registry"
            ))),
        }
    }

    /// The schemas that these messages name.
    pub(crate) async fn schemas_of(
        &mut self,
        messages: impl Iterator<Item = &[u8]>,
    ) -> Result<Schemas> {
        let mut named = Schemas::default();
        for id in BTreeSet::from_iter(messages.filter_map(schema_id)) {
            if !self.known.contains_key(&id) {
                if self.known.len() >= MOST_SCHEMAS {
                    self.known.clear();
                }
                self.known.insert(id, self.fetch(id).await?);
            }
            named.insert(id, self.known[&id].clone());
        }
        Ok(named)
    }
}

/// A row for each of these messages, which have one schema. The error says why one of them has none.
pub(crate) fn decode(messages: &[&[u8]], schemas: &Schemas) -> Result<RecordBatch, String> {
    let id = messages.first().and_then(|message| schema_id(message));
    let id = id.ok_or("it does not start with a zero byte and a schema's id")?;
    let Some(Some(schema)) = schemas.get(&id) else {
        return Err(format!("the registry has no schema {id}"));
    };
    let mut decoder = match guarded("Avro", || decoder(id, schema)) {
        Ok(decoder) => decoder,
        Err(error) => return Err(format!("its schema {id} is not usable: {error}")),
    };
    let decode = || {
        for message in messages {
            let room = decoder.capacity();
            let is_whole = decoder.decode(message).ok() == Some(message.len())
                && decoder.capacity() + 1 == room;
            is_whole.then_some(()).ok_or("")?;
        }
        decoder.flush().ok().flatten().ok_or("")
    };
    // The decoder's own error could repeat a value.
    guarded("Avro", decode).map_err(|_| format!("it does not fit its schema {id}"))
}
