//! What the commands print of pipes.

use std::time::Duration;

use serde_json::json;
use waldelta_model::Target;
use waldelta_pipeline::pipes::{PipeSet, PipeStatus};

use crate::catalog::Listed;
use crate::output::{lower, or_dash};
use crate::status::Entry;

const STATUS_WITHIN: Duration = Duration::from_secs(3);

/// For a service's `/status` and `/metrics`, which must answer.
pub(crate) async fn served(pipes: &PipeSet) -> Vec<PipeStatus> {
    match pipes.is_empty() {
        true => Vec::new(),
        false => tokio::time::timeout(STATUS_WITHIN, pipes.status())
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default(),
    }
}

pub(crate) fn entries(pipes: Vec<PipeStatus>) -> Vec<Entry> {
    let entry = |pipe: PipeStatus| Entry {
        cells: vec![
            pipe.name.clone(),
            lower(pipe.state),
            or_dash(pipe.rows),
            or_dash(pipe.version),
            pipe.rejected.to_string(),
            or_dash(pipe.lag),
        ],
        json: json!(pipe),
        state: lower(pipe.state),
        problem: pipe.reason,
        name: pipe.table,
        target: pipe.target,
    };
    pipes.into_iter().map(entry).collect()
}

/// The tables that `catalog` registers for these pipes.
pub(crate) fn listed(pipes: Vec<PipeStatus>) -> Vec<Listed> {
    let mut all = Vec::new();
    for pipe in pipes.into_iter().filter(|it| it.version.is_some()) {
        let (name, PipeStatus { table, target, location, rejected, .. }) =
            (pipe.rejected_table(), pipe);
        let (own, lake) = (
            Target::default_for(&name),
            location.strip_suffix(target.as_str()).unwrap_or_default().to_owned(),
        );
        all.push(Listed { name: table, target, location });
        all.extend((rejected > 0).then(|| Listed {
            name,
            location: lake + own.as_str(),
            target: own,
        }));
    }
    all
}
