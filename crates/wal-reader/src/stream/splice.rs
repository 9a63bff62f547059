//! Joins the messages of a read in bulk to those that the WAL sender has sent.
//!
//! The read starts at the slot's confirmed position, so its first transactions have been passed on already.
//! Their Relation messages are dropped with them, since the sender has described the same relations for the same
//! changes. Postgres 14 may not have done so for an attached partition, whose table is then still to be copied.
//! A streamed transaction comes again from its start, so those that are open at either end of the read are
//! taken back by an abort.

use bytes::{BufMut, BytesMut};
use waldelta_model::Lsn;

use super::DATA_HEADER_BYTES;
use super::progress::{Inside, Progress};
use super::text::Printer;
use crate::SourceError;
use crate::connection::LONGEST_MESSAGE;
use crate::pgoutput::{self, Message, Streaming};

/// Appends a frame as the WAL sender would make it, around what `write` appends.
fn frame<T>(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    out.extend_from_slice(b"d\0\0\0\0");
    let result = write(out);
    let length = u32::try_from(out.len() - start - 1).unwrap_or(u32::MAX);
    out[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
    result
}

fn data<T>(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    frame(out, |out| {
        out.push(b'w');
        out.extend_from_slice(&[0; DATA_HEADER_BYTES]);
        write(out)
    })
}

fn abort(out: &mut Vec<u8>, xid: u32) {
    data(out, |out| {
        out.push(b'A');
        out.put_u32(xid);
        out.put_u32(xid);
    });
}

fn whole(frames: Vec<u8>) -> BytesMut {
    bytes::Bytes::from(frames).into()
}

/// The frames that take back the open transactions, and then say that the stream is at `position`.
pub(super) fn seam(progress: &Progress, position: Lsn) -> BytesMut {
    let mut out = Vec::new();
    if progress.inside == Inside::Block {
        data(&mut out, |out| out.push(b'E'));
    }
    for &xid in &progress.open {
        abort(&mut out, xid);
    }
    frame(&mut out, |out| {
        out.push(b'k');
        out.put_u64(position.0);
        out.put_bytes(0, 9);
    });
    whole(out)
}

pub(super) struct Splice {
    /// The transactions that end at or before this are left out.
    from: Lsn,
    is_skipping: bool,
    /// Set if values come in their binary forms.
    printer: Option<Printer>,
    frames: Vec<u8>,
}

impl Splice {
    pub(super) fn new(from: Lsn, printer: Option<Printer>) -> Self {
        Self { from, is_skipping: false, printer, frames: Vec::new() }
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.frames.reserve(bytes);
    }

    pub(super) fn push(&mut self, message: &[u8]) -> Result<(), SourceError> {
        if let Some(printer) = &mut self.printer {
            printer.follow(message)?;
        }
        let tag = message.first();
        if tag == Some(&b'B')
            && let Message::Begin { commit_start, .. } = pgoutput::decode(message)?
        {
            self.is_skipping = self.from.includes_commit_at(commit_start);
        }
        if self.is_skipping {
            self.is_skipping = tag != Some(&b'C');
            return Ok(());
        }
        let start = self.frames.len();
        match (Streaming::decode(message)?, &self.printer) {
            (Some(Streaming::Commit(commit)), _) if self.from.includes_commit_at(commit.start) => {
                abort(&mut self.frames, commit.xid)
            }
            (_, Some(printer)) => data(&mut self.frames, |out| printer.print(message, out))?,
            (_, None) => data(&mut self.frames, |out| out.extend_from_slice(message)),
        }
        // Text can be twice as long as binary. Nobody would read a longer frame, or the ones after it.
        if self.frames.len() - start > LONGEST_MESSAGE {
            return Err(SourceError::Malformed("a row's text is longer than the limit of 1 GiB"));
        }
        Ok(())
    }

    pub(super) fn take(&mut self) -> BytesMut {
        whole(std::mem::take(&mut self.frames))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Event, event};
    use super::*;
    use crate::connection::frames;

    fn message(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
        [&[tag][..], &parts.concat()].concat()
    }

    /// Its commit record starts at `at`, and has five bytes.
    fn transaction(at: u64) -> [Vec<u8>; 3] {
        let (start, end) = (at.to_be_bytes(), (at + 5).to_be_bytes());
        [
            message(b'B', &[&start, &[0; 12]]),
            b"I".to_vec(),
            message(b'C', &[&[0], &start, &end, &[0; 8]]),
        ]
    }

    fn block(xid: u32) -> [Vec<u8>; 3] {
        [message(b'S', &[&xid.to_be_bytes(), &[1]]), b"U".to_vec(), b"E".to_vec()]
    }

    fn commit(xid: u32, at: u64) -> Vec<u8> {
        let (start, end) = (at.to_be_bytes(), (at + 5).to_be_bytes());
        message(b'c', &[&xid.to_be_bytes(), &[0], &start, &end, &[0; 8]])
    }

    fn spliced(from: u64, messages: &[Vec<u8>]) -> BytesMut {
        let mut splice = Splice::new(Lsn(from), None);
        for message in messages {
            splice.push(message).unwrap();
        }
        splice.take()
    }

    fn tags(bytes: &mut [u8]) -> String {
        let tag = |(tag, body): (u8, &mut [u8])| match event(tag, body).unwrap().unwrap() {
            Event::Data(message) => char::from(message[0]),
            Event::Keepalive(_) => 'k',
        };
        frames(bytes).map(tag).collect()
    }

    #[test]
    fn a_transaction_that_was_passed_on_is_dropped_or_taken_back() {
        let messages =
            [&block(7)[..], &transaction(10), &[commit(7, 15)], &transaction(20)].concat();
        let expected = [(10, "SUEBICcBIC"), (15, "SUEcBIC"), (20, "SUEABIC"), (25, "SUEA")];
        for (from, expected) in expected {
            assert_eq!(tags(&mut spliced(from, &messages)), expected, "{from}");
        }
    }

    #[test]
    fn the_source_changes_only_where_all_that_is_open_can_be_taken_back() {
        let messages = [&block(7)[..], &transaction(10), &block(8)].concat();
        let (mut bytes, mut progress) = (spliced(0, &messages), Progress::default());
        let mut head = bytes.split_to(spliced(0, &messages[..4]).len());
        progress.follow(&mut head, false);
        assert_eq!((progress.inside, progress.position), (Inside::Transaction, Lsn(0)));

        let length = progress.follow(&mut bytes, true);
        assert_eq!((tags(&mut bytes.split_to(length)), progress.position), ("IC".into(), Lsn(15)));

        progress.follow(&mut spliced(0, &messages[6..8]), false);
        let mut frames = seam(&progress, Lsn(40));
        assert_eq!(tags(&mut frames), "EAAk");
        progress.follow(&mut frames, false);
        assert_eq!((progress.inside, progress.position), (Inside::Nothing, Lsn(40)));
        assert!(progress.open.is_empty());
    }
}
