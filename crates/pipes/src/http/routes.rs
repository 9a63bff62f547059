//! The routes of `[ingest]`. No answer repeats a token or a record's text.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request as HttpRequest, State};
use axum::http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER,
    WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};
use tokio::time::timeout;

use super::inbox::{Answer, Inbox, Request, refusal};
use crate::definition::Format;
use crate::formats::Compression;

const BODY_WITHIN: Duration = Duration::from_secs(120);
const COMMIT_WITHIN: Duration = Duration::from_secs(120);

/// By each name that stands for a pipe.
pub(crate) type Inboxes = watch::Receiver<BTreeMap<String, Arc<Inbox>>>;

fn respond(answer: Result<Answer, Answer>) -> Response {
    let (Ok((status, body)) | Err((status, body))) = answer;
    let extra = match status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some([(RETRY_AFTER, "1")])
        }
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
        _ => None,
    };
    // A load balancer may then give the retry to the process that loads the pipe.
    let close = (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(CONNECTION, "close")]);
    (status, [(CONTENT_TYPE, "application/json")], extra, close, format!("{body}\n"))
        .into_response()
}

fn unavailable() -> Answer {
    let reason = "this process is not loading the pipe now: it stands by, or the pipe is paused or has a fault. Send the request again";
    refusal(StatusCode::SERVICE_UNAVAILABLE, reason)
}

fn bad(reason: impl ToString) -> Answer {
    refusal(StatusCode::BAD_REQUEST, reason)
}

/// A header's first word, in lower case.
fn word(headers: &HeaderMap, name: HeaderName) -> String {
    let text = headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    text.split(';').next().unwrap_or_default().trim().to_lowercase()
}

fn admit(inboxes: &Inboxes, name: &str, headers: &HeaderMap) -> Result<Arc<Inbox>, Answer> {
    let inbox = inboxes.borrow().get(name).cloned();
    let inbox = inbox.ok_or_else(|| {
        refusal(
            StatusCode::NOT_FOUND,
            "this process has no HTTP pipe of that name. Another shard may have it",
        )
    })?;
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    match given.filter(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"bearer ") && inbox.admits(token.trim_ascii())
    }) {
        Some(_) if inbox.committed().is_none() => Err(unavailable()),
        Some(_) => Ok(inbox),
        None => Err(refusal(
            StatusCode::UNAUTHORIZED,
            "send the pipe's token as `Authorization: Bearer TOKEN`",
        )),
    }
}

type ChannelOffset = (String, u64);

/// The channel with its offset, and whether the rows are keys to delete.
fn parameters(query: &str) -> Result<(Option<ChannelOffset>, bool), &'static str> {
    let (mut channel, mut offset, mut op) = (None, None, None);
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
        let slot = match &*name {
            "channel" => &mut channel,
            "offset" => &mut offset,
            "op" => &mut op,
            _ => return Err("the parameters are channel, offset and op"),
        };
        slot.replace(value).map_or(Ok(()), |_| Err("a parameter is given twice"))?;
    }
    let is_name = |name: &str| {
        (1..=128).contains(&name.len())
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-.:".contains(&it))
    };
    let channel = match (channel, offset.map(|text| text.parse::<i64>())) {
        (None, None) => None,
        (Some(name), _) if !is_name(&name) => {
            return Err("a channel's name has up to 128 letters, digits, `_`, `-`, `.` and `:`");
        }
        (Some(name), Some(Ok(offset @ 0..))) => Some((name.into_owned(), offset as u64)),
        _ => return Err("give both channel and offset, which is a whole number from 0"),
    };
    match op.as_deref() {
        None | Some("delete") => Ok((channel, op.is_some())),
        Some(_) => Err("op can only be delete"),
    }
}

/// Room is taken before bytes are, so waiting bodies never have more memory than the inbox allows.
async fn receive(
    inbox: &Inbox,
    length: usize,
    body: Body,
) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), Answer> {
    let mut room = None::<OwnedSemaphorePermit>;
    let mut reserve = |total: usize| {
        if total > inbox.max_request {
            let reason = format!(
                "the body is longer than ingest.max_request, {} bytes. Send smaller requests",
                inbox.max_request
            );
            return Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        let more = total.saturating_sub(room.as_ref().map_or(0, OwnedSemaphorePermit::num_permits));
        let more = inbox.room.clone().try_acquire_many_owned(more as u32);
        let more = more.map_err(|_| {
            refusal(StatusCode::TOO_MANY_REQUESTS, "the pipe is behind. Send the request again")
        })?;
        match &mut room {
            Some(room) => room.merge(more),
            None => room = Some(more),
        }
        Ok(())
    };
    reserve(length)?;
    let (mut bytes, mut parts) = (Vec::with_capacity(length), body.into_data_stream());
    while let Some(part) = parts.next().await {
        let part = part.map_err(|_| bad("the body was cut short"))?;
        reserve(bytes.len() + part.len())?;
        bytes.extend_from_slice(&part);
    }
    Ok((bytes, room))
}

async fn post_rows(inboxes: Inboxes, name: String, request: HttpRequest) -> Result<Answer, Answer> {
    let (head, body) = request.into_parts();
    let inbox = admit(&inboxes, &name, &head.headers)?;
    let (channel, deletes) = parameters(head.uri.query().unwrap_or_default()).map_err(bad)?;
    let compression = match &*word(&head.headers, CONTENT_ENCODING) {
        "" | "identity" => Compression::None,
        "gzip" | "x-gzip" => Compression::Gzip,
        "zstd" => Compression::Zstd,
        _ => {
            return Err(refusal(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "Content-Encoding can be gzip or zstd",
            ));
        }
    };
    let format = match &*word(&head.headers, CONTENT_TYPE) {
        "application/vnd.apache.arrow.stream" => None,
        "text/csv" | "text/tab-separated-values" => Some(Format::Csv),
        other if other.contains("json") && inbox.format == Format::Csv => Some(Format::Json),
        _ => Some(inbox.format),
    };
    let received = timeout(
        BODY_WITHIN,
        receive(&inbox, word(&head.headers, CONTENT_LENGTH).parse().unwrap_or(0), body),
    )
    .await;
    let (body, room) = received
        .map_err(|_| refusal(StatusCode::REQUEST_TIMEOUT, "the body took over 2 minutes"))??;
    let (answer, answered) = oneshot::channel();
    inbox
        .sender
        .send(Request { body, compression, format, channel, deletes, answer, room })
        .map_err(|_| unavailable())?;
    timeout(COMMIT_WITHIN, answered).await.ok().and_then(Result::ok).ok_or_else(unavailable)
}

fn get_channel(
    inboxes: &Inboxes,
    name: &str,
    channel: &str,
    headers: &HeaderMap,
) -> Result<Answer, Answer> {
    let inbox = admit(inboxes, name, headers)?;
    let offset = inbox.committed().as_ref().ok_or_else(unavailable)?.get(channel).copied();
    Ok((StatusCode::OK, serde_json::json!({"offset": offset})))
}

pub(super) fn router(inboxes: Inboxes) -> Router {
    let rows = async |State(inboxes), Path(name), request| {
        respond(post_rows(inboxes, name, request).await)
    };
    let channel = async |State(inboxes): State<Inboxes>,
                         Path((name, channel)): Path<(String, String)>,
                         headers: HeaderMap| {
        respond(get_channel(&inboxes, &name, &channel, &headers))
    };
    let known = "there are POST /v1/pipes/NAME/rows and GET /v1/pipes/NAME/channels/CHANNEL";
    Router::new()
        .route("/v1/pipes/{name}/rows", post(rows))
        .route("/v1/pipes/{name}/channels/{channel}", get(channel))
        .fallback(async move || respond(Err(refusal(StatusCode::NOT_FOUND, known))))
        .with_state(inboxes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_parameter_is_refused_and_never_ignored() {
        assert_eq!(
            parameters("offset=0&channel=a.1&op=delete"),
            Ok((Some(("a.1".into(), 0)), true))
        );
        assert_eq!(parameters(""), Ok((None, false)));
        for query in [
            "channel=a",
            "offset=1",
            "chanel=a&offset=1",
            "channel=a&offset=-1",
            "channel=a%2Fb&offset=1",
            "op=Delete",
            "op=delete&op=delete",
        ] {
            assert!(parameters(query).is_err(), "{query}");
        }
    }
}
