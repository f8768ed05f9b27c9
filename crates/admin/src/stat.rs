//! One `stat` over all members of a plane that the caller may read.

use borough_api::{
    Client, ClientError, Survey,
    v1::{StatRequest, StatResponse},
};
use borough_config::Namespace;

pub struct MergedStat {
    pub stat: StatResponse,
    /// How many members the caller may not read.
    pub left_out: usize,
    pub failed: Vec<(Namespace, ClientError)>,
}

/// Asks each member and merges their rows. It fails only if no member answers.
pub async fn across_members(
    client: &Client,
    request: &StatRequest,
) -> Result<MergedStat, ClientError> {
    let Survey { answers, refused, mut failed } =
        client.survey(async |member| member.stat(request.clone()).await).await?;
    if answers.is_empty() && !failed.is_empty() {
        return Err(failed.remove(0).1);
    }
    // A name need not exist in every member.
    failed.retain(|(_, error)| !error.is_not_found());
    let stat = StatResponse {
        window: answers.first().and_then(|(_, stat)| stat.window),
        rows: answers.iter().flat_map(|(_, stat)| stat.rows.clone()).collect(),
        unheard_proxies: answers.iter().map(|(_, stat)| stat.unheard_proxies).sum(),
        has_gaps: answers.iter().any(|(_, stat)| stat.has_gaps),
        proxies_without_hosts: answers.iter().map(|(_, stat)| stat.proxies_without_hosts).sum(),
    };
    Ok(MergedStat { stat, left_out: refused.len(), failed })
}
