//! What the commands print of pipes.

use std::time::Duration;

use serde_json::json;
use waldelta_model::{TableName, Target};
use waldelta_pipeline::pipes::{PipeSet, PipeStatus};

use crate::catalog::Listed;
use crate::output::{Appendix, aligned, or_dash};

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

pub(crate) fn add_status(mut appendix: Appendix, pipes: &[PipeStatus]) -> Appendix {
    let mut rows =
        vec![["PIPE", "STATE", "ROWS", "VERSION", "REJECTED", "WAITING", ""].map(String::from)];
    rows.extend(pipes.iter().map(|pipe| {
        let (state, reason) =
            (format!("{:?}", pipe.state).to_lowercase(), pipe.reason.clone().unwrap_or_default());
        [
            pipe.name.clone(),
            state,
            or_dash(pipe.rows),
            or_dash(pipe.version),
            pipe.rejected.to_string(),
            or_dash(pipe.lag),
            reason,
        ]
    }));
    if !pipes.is_empty() {
        appendix.lines = [vec![String::new()], aligned(&rows), appendix.lines].concat();
    }
    Appendix { pipes: pipes.iter().map(|pipe| json!(pipe)).collect(), ..appendix }
}

/// The tables that `catalog` registers for these pipes.
pub(crate) fn listed(pipes: Vec<PipeStatus>) -> Vec<Listed> {
    let mut all = Vec::new();
    for PipeStatus { table, target, location, rejected, .. } in
        pipes.into_iter().filter(|it| it.version.is_some())
    {
        let name =
            TableName { schema: table.schema.clone(), table: format!("{}_rejected", table.table) };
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
