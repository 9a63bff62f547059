//! Decodes some of a topic's messages, in their order.

use tokio_util::sync::CancellationToken;

use super::fetched::{Fetched, Fetcher, Received};
use crate::definition::{Format, Pipe};
use crate::error::Result;
use crate::formats::feeder::Feeder;
use crate::formats::registry::{self, Registry, Schemas, schema_id};
use crate::shape::value::{Value, array, object};
use crate::shape::{Origin, Records, Shaper, shape_chunks};
use crate::source::wait;

pub(super) struct Decoder {
    registry: Option<Registry>,
}

/// A tombstone's key is a JSON object with the key's columns, or else the one column's value.
fn parse_key<'a>(bytes: &'a [u8], origin: Origin, pipe: &Pipe, records: &mut Records<'a>) {
    let text = str::from_utf8(bytes).ok().filter(|text| {
        !text.is_empty() && !text.contains(char::is_control) || text.starts_with('{')
    });
    match (text.and_then(object), text, &pipe.key[..]) {
        (Some(fields), ..) => records.fields.extend(fields),
        (None, Some(text), [name]) => {
            let is_quoted = text.starts_with('"')
                && serde_json::from_str::<String>(text).is_ok()
                && text.ends_with('"');
            records.fields.push((
                name.clone().into(),
                if is_quoted { Value::json(text) } else { Value::Cell(text.into()) },
            ));
        }
        (None, _, []) => {
            return records.reject(origin, bytes, "it is a tombstone, and the pipe has no `key`");
        }
        _ => return records.reject(
            origin,
            bytes,
            "it is a tombstone whose key is not text or a JSON object with the columns of `key`",
        ),
    }
    records.end(origin, bytes, true);
}

fn read_avro(
    schemas: &Schemas,
    messages: &[&[u8]],
    origins: &[Origin],
    shaper: &mut Shaper<'_>,
) -> Result<()> {
    match (registry::decode(messages, schemas), messages) {
        (Ok(batch), _) => shaper.batch(&batch, origins),
        (Err(reason), &[message]) => {
            let mut records = Records::default();
            records.reject(origins[0], message, reason);
            shaper.records(records)
        }
        (Err(_), _) => {
            let half = messages.len() / 2;
            read_avro(schemas, &messages[..half], &origins[..half], shaper)?;
            read_avro(schemas, &messages[half..], &origins[half..], shaper)
        }
    }
}

/// `schemas` is set for Avro.
fn decode(fetched: &Fetched, schemas: Option<&Schemas>, shaper: &mut Shaper<'_>) -> Result<()> {
    let bytes_of = |it: &Received| fetched.bytes_of(it);
    let (mut feeder, is_debezium) =
        (Feeder::new(shaper.pipe.format), shaper.pipe.format == Format::Debezium);
    let kind = |it: &Received| (it.is_tombstone, schema_id(bytes_of(it)));
    for run in fetched.all.chunk_by(|one, two| kind(one) == kind(two)) {
        let (is_tombstone, id) = kind(&run[0]);
        if let Some(schemas) = schemas.filter(|_| !is_tombstone || id.is_some()) {
            feeder.flush(shaper)?;
            let (messages, origins): (Vec<_>, Vec<_>) =
                run.iter().map(|it| (bytes_of(it), it.origin)).unzip();
            shaper.deletes = is_tombstone;
            read_avro(schemas, &messages, &origins, shaper)?;
            shaper.deletes = false;
            continue;
        }
        // Debezium's tombstone only follows its delete.
        for message in run.iter().filter(|_| !(is_tombstone && is_debezium)) {
            let (bytes, origin) = (bytes_of(message), message.origin);
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
            match bytes.starts_with(b"[").then(|| array(str::from_utf8(bytes).ok()?)).flatten() {
                _ if is_tombstone => feeder.push_with(parse_key, bytes, origin, shaper)?,
                Some(elements) => {
                    let mut numbered = elements.into_iter().zip(1..);
                    numbered.try_for_each(|(it, row)| {
                        feeder.push(it.get().as_bytes(), Origin { row, ..origin }, shaper)
                    })?
                }
                None => feeder.push(bytes, origin, shaper)?,
            }
        }
    }
    feeder.flush(shaper)
}

impl Decoder {
    pub(super) fn new(schema_registry: Option<&str>) -> Result<Self> {
        Ok(Self { registry: schema_registry.map(Registry::new).transpose()? })
    }

    /// Passes on all that `fetcher` gives. Only this thread asks the registry, so no helper waits for that.
    pub(super) fn pass(
        &mut self,
        fetcher: &mut Fetcher<'_>,
        stop: &CancellationToken,
        shaper: &mut Shaper<'_>,
    ) -> Result<()> {
        let next = || {
            let Some(fetched) = fetcher.fetch()? else { return Ok(None) };
            let schemas = self.registry.as_mut().map(|registry| {
                wait(stop, registry.schemas_of(fetched.all.iter().map(|it| fetched.bytes_of(it))))?
            });
            Ok(Some((fetched, schemas.transpose()?)))
        };
        shape_chunks(shaper, &mut (), next, |(fetched, schemas), (), shaper| {
            decode(fetched, schemas.as_ref(), shaper)
        })
    }
}
