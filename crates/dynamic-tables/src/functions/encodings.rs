//! Functions of bytes: digests, and the texts that stand for them.

use openssl::base64;
use openssl::hash::{MessageDigest, hash};

use super::{Signature, signature};
use crate::error::{Error, Result};
use crate::values::cast::{hex, parse};
use crate::values::{Cell, Type};

const BASE64_LINE_BYTES: usize = 57;

fn digest(kind: MessageDigest, cell: &Cell<'_>) -> Result<Cell<'static>> {
    let digest = hash(kind, cell.bytes()).map_err(|error| Error::Engine(error.to_string()))?;
    Ok(Cell::Bytes(digest.to_vec().into()))
}

fn md5(c: &[Cell<'_>]) -> Result<Cell<'static>> {
    Ok(hex(digest(MessageDigest::md5(), &c[0])?.bytes()).into())
}

fn unknown_format() -> Error {
    Error::data("encode and decode have only the formats 'hex' and 'base64'")
}

fn encode(c: &[Cell<'_>]) -> Result<Cell<'static>> {
    let line = |bytes: &[u8]| {
        base64::encode_block(bytes) + if bytes.len() == BASE64_LINE_BYTES { "\n" } else { "" }
    };
    match c[1].text() {
        "hex" => Ok(hex(c[0].bytes()).into()),
        "base64" => Ok(String::from_iter(c[0].bytes().chunks(BASE64_LINE_BYTES).map(line)).into()),
        _ => Err(unknown_format()),
    }
}

fn decode(c: &[Cell<'_>]) -> Result<Cell<'static>> {
    let text = c[0].text().replace([' ', '\t', '\n', '\r'], "");
    match c[1].text() {
        "hex" => parse(&format!("\\x{text}"), &Type::Bytea),
        "base64" => match base64::decode_block(&text) {
            Ok(bytes) if base64::encode_block(&bytes) == text => Ok(Cell::Bytes(bytes.into())),
            _ => Err(Error::data("a text is not valid base64")),
        },
        _ => Err(unknown_format()),
    }
}

fn overlay(c: &[Cell<'_>], count: i64) -> Result<Cell<'static>> {
    let start = usize::try_from(c[2].int() - 1)
        .map_err(|_| Error::data("negative substring length not allowed"))?;
    let (old, end) = (c[0].bytes().iter(), (start as i64 + count).max(0) as usize);
    Ok(Cell::Bytes(
        old.clone().take(start).chain(c[1].bytes()).chain(old.skip(end)).copied().collect(),
    ))
}

pub(super) fn signatures() -> Vec<Signature> {
    use Type::{Bytea, Int4, Int8, Text};
    vec![
        signature("md5", &[Text], Text, md5),
        signature("md5", &[Bytea], Text, md5),
        signature("sha224", &[Bytea], Bytea, |c| digest(MessageDigest::sha224(), &c[0])),
        signature("sha256", &[Bytea], Bytea, |c| digest(MessageDigest::sha256(), &c[0])),
        signature("sha384", &[Bytea], Bytea, |c| digest(MessageDigest::sha384(), &c[0])),
        signature("sha512", &[Bytea], Bytea, |c| digest(MessageDigest::sha512(), &c[0])),
        signature("||", &[Bytea, Bytea], Bytea, |c| {
            Ok(Cell::Bytes([c[0].bytes(), c[1].bytes()].concat().into()))
        }),
        signature("reverse", &[Bytea], Bytea, |c| {
            Ok(Cell::Bytes(c[0].bytes().iter().rev().copied().collect()))
        }),
        signature("overlay", &[Bytea, Bytea, Int4], Bytea, |c| {
            overlay(c, c[1].bytes().len() as i64)
        }),
        signature("overlay", &[Bytea, Bytea, Int4, Int4], Bytea, |c| overlay(c, c[3].int())),
        signature("encode", &[Bytea, Text], Text, encode),
        signature("decode", &[Text, Text], Bytea, decode),
        signature("to_hex", &[Int4], Text, |c| Ok(format!("{:x}", c[0].int() as i32).into())),
        signature("to_hex", &[Int8], Text, |c| Ok(format!("{:x}", c[0].int()).into())),
    ]
}
