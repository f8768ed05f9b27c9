//! Records an Event when a document is new, has changed, or fares differently.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use borough_api::v1::document_status::State;
use borough_cluster::{Agent, Event, model::ConfigMap};
use borough_config::Namespace;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use super::Reporter;
use crate::Plane;

/// What passes within this time, such as the wait for a first answer, gets no Event.
pub(super) const SETTLING_TIME: Duration = Duration::from_millis(500);
pub(super) const RETRY: Duration = Duration::from_secs(10);
/// A peer that comes and goes must not fill the cluster with Events.
pub(super) const QUOTA: Quota =
    Quota::per_minute(NonZeroU32::MIN).allow_burst(NonZeroU32::new(10).expect("not zero"));

struct Recorded {
    last: Option<(Arc<ConfigMap>, String)>,
    limiter: DefaultDirectRateLimiter,
}

pub(crate) async fn keep_recording_events(
    plane: &Plane,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let (mut directories, mut boards) = (plane.directory.subscribe(), plane.board.subscribe());
    let mut recorded = HashMap::<(String, Option<String>), Recorded>::new();
    loop {
        tokio::time::sleep(SETTLING_TIME).await;
        let documents = {
            let (directory, board) =
                (directories.borrow_and_update().clone(), boards.borrow_and_update());
            let present = directory
                .member(namespace)
                .map(|member| &member.config_maps[..])
                .unwrap_or_default();
            recorded.retain(|(name, key), _| {
                present.iter().any(|it| (&it.name, &it.key) == (name, key))
            });
            Reporter {
                plane: &plane.config.plane,
                reader: namespace,
                directory: &directory,
                board: &board,
            }
            .documents()
        };
        let mut is_behind = false;
        for (config_map, status) in documents {
            let new = || Recorded { last: None, limiter: RateLimiter::direct(QUOTA) };
            let recorded = recorded
                .entry((config_map.name.clone(), config_map.key.clone()))
                .or_insert_with(new);
            let news = Some((config_map.clone(), status.reason.clone()));
            if !plane.election.is_writer() && plane.election.another_writes() {
                recorded.last.clone_from(&news);
            }
            if recorded.last == news {
                continue;
            }
            if plane.election.is_writer() && recorded.limiter.check().is_ok() {
                tracing::info!(%namespace, document = config_map.name, reason = status.reason, "{}", status.detail);
                let key = config_map.key.as_ref().map(|key| format!("{key}: ")).unwrap_or_default();
                let message = key + [status.detail.as_str(), &status.remedy].join(". ").trim_end();
                let is_warning = status.state() != State::Ready
                    && !["Offered", "Making"].contains(&status.reason.as_str());
                match agent
                    .record_event(
                        &config_map.to_ref(),
                        &Event { is_warning, reason: status.reason, message },
                    )
                    .await
                {
                    Ok(()) => recorded.last.clone_from(&news),
                    Err(error) => tracing::warn!("{error}"),
                }
            }
            is_behind |= recorded.last != news;
        }
        tokio::select! {
            _ = directories.changed() => {}
            _ = boards.changed() => {}
            () = tokio::time::sleep(RETRY), if is_behind => {}
        }
    }
}
