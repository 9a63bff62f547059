//! Runs copies in groups that share a snapshot.
//!
//! One group has all of `copy.workers`. If it takes long, a second one with a single connection copies
//! small tables meanwhile, so that they do not wait for hours behind a large one.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use waldelta_model::Lsn;
use waldelta_wal_reader::{Catalog, Server, Throttle};

use super::table::copy_table;
use super::{Copied, CopyId, CopyRequest, snapshot};
use crate::context::Context;
use crate::error::Error;
use crate::selection::{Members, describe_wanted};

/// An old snapshot holds back vacuum, so a group stays small.
const GROUP_PAGES: u64 = 1 << 17;
/// A table with a key goes on at another snapshot after this long, once smaller tables have had their turn.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(120);
const GROUP_TABLES: usize = 100;
/// The most that the second group copies.
const SMALL_PAGES: u64 = 1 << 13;
const SECOND_GROUP_AFTER: Duration = Duration::from_secs(2);

/// The kind of group that can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Main,
    Small,
}

impl Room {
    pub(crate) const MOST_TABLES: usize = GROUP_TABLES;

    /// The next group, from tables and their sizes in pages. The smallest go first.
    pub(crate) fn choose<T: Ord>(self, mut ready: Vec<(u64, T)>) -> Vec<T> {
        if ready.len() > GROUP_TABLES {
            ready.select_nth_unstable(GROUP_TABLES);
            ready.truncate(GROUP_TABLES);
        }
        ready.sort_unstable();
        let (mut group, mut total) = (Vec::new(), 0);
        for (pages, table) in ready {
            total += pages;
            match self {
                Self::Main if total <= GROUP_PAGES || group.is_empty() => group.push(table),
                Self::Small if total <= SMALL_PAGES => group.push(table),
                _ => break,
            }
        }
        group
    }
}

pub(crate) enum Report {
    /// The snapshot of these copies holds, or will hold, all that ends at or before the LSN.
    NotBefore(Arc<[CopyId]>, Lsn),
    /// With None, it is to go on at another snapshot. The flag says whether it has recorded any progress.
    Finished(CopyId, Result<Option<Box<Copied>>, Arc<Error>>, bool),
    /// The group has ended. Any of these that has not finished was cancelled or has died.
    Ended(Arc<[CopyId]>),
}

struct Job {
    ids: Arc<[CopyId]>,
    started: Instant,
    task: AbortOnDropHandle<()>,
}

/// Reports a group's end, however that comes.
struct EndGuard(mpsc::UnboundedSender<Report>, Arc<[CopyId]>);

impl Drop for EndGuard {
    fn drop(&mut self) {
        let _ = self.0.send(Report::Ended(self.1.clone()));
    }
}

pub(crate) struct CopyJobs {
    main: Option<Job>,
    small: Option<Job>,
    throttle: Option<Arc<Throttle>>,
    sender: mpsc::UnboundedSender<Report>,
    reports: mpsc::UnboundedReceiver<Report>,
}

impl Default for CopyJobs {
    fn default() -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        Self { main: None, small: None, throttle: None, sender, reports }
    }
}

impl CopyJobs {
    pub(crate) fn is_running(&self) -> bool {
        self.main.is_some() || self.small.is_some()
    }

    /// When the second group may start, if it is free.
    pub(crate) fn small_room_at(&self) -> Option<Instant> {
        Some(self.main.as_ref().filter(|_| self.small.is_none())?.started + SECOND_GROUP_AFTER)
    }

    pub(crate) fn room(&self) -> Option<Room> {
        match self.small_room_at() {
            _ if self.main.is_none() => Some(Room::Main),
            Some(at) if at <= Instant::now() => Some(Room::Small),
            _ => None,
        }
    }

    /// The tables must be published, and their changes spooled, before this is called.
    pub(crate) fn start(
        &mut self,
        room: Room,
        context: &Context,
        primary: Server,
        requests: Vec<CopyRequest>,
    ) {
        let (settings, monitor) = (context.settings.clone(), context.monitor.clone());
        if self.throttle.is_none() {
            self.throttle = settings.copy.bytes_per_second.map(|rate| Throttle::new(rate).into());
        }
        let ids: Arc<[CopyId]> = requests.iter().map(|request| request.id.clone()).collect();
        let (throttle, guard) = (self.throttle.clone(), EndGuard(self.sender.clone(), ids.clone()));
        let workers = if room == Room::Main { settings.copy.workers } else { 1 };
        let task = tokio::spawn(async move {
            let guard = guard;
            let report = |report| drop(guard.0.send(report));
            let not_before = |lsn| report(Report::NotBefore(guard.1.clone(), lsn));
            let prepare = async {
                let started = Instant::now();
                let snapshot =
                    snapshot::take(&settings, &primary, workers, throttle, not_before).await?;
                // The transactions that it waited for hold back vacuum for that long anyway.
                let deadline = Instant::now() + SNAPSHOT_LIFE.max(started.elapsed() * 4);
                let asked = Vec::from_iter(
                    requests.iter().map(|it| (&it.source, Some(&it.planned.definition))),
                );
                let (publications, members) = (settings.publications(), &mut Members::default());
                let found =
                    describe_wanted(Catalog::new(&snapshot.sql, &publications), &asked, members)
                        .await?;
                let snapshot = Arc::new(snapshot);
                Ok(Vec::from_iter(
                    found.into_iter().map(|found| Ok(((snapshot.clone(), deadline), found))),
                ))
            };
            let prepared = prepare
                .await
                .unwrap_or_else(|error: Error| vec![Err(Arc::new(error)); requests.len()]);
            let copy = |(request, prepared): (CopyRequest, Result<_, Arc<Error>>)| async {
                let (id, cancelled, progress) =
                    (request.id.clone(), request.cancelled.clone(), request.progress.clone());
                let pieces =
                    || progress.as_ref().map_or(0, |it| it.state().manifest.record.pieces.len());
                let before = pieces();
                let copy = async {
                    let (snapshot, found) = prepared?;
                    let meter = monitor.start_task(format!("copying {}", request.source.name));
                    request.meter.watch(&meter);
                    let copied = copy_table(&settings, snapshot, found, request.into(), &meter);
                    copied.await.map(|copied| copied.map(Box::new)).map_err(Arc::new)
                };
                if let Some(result) = cancelled.run_until_cancelled(copy).await {
                    report(Report::Finished(id, result, pieces() > before));
                }
            };
            stream::iter(requests.into_iter().zip(prepared))
                .for_each_concurrent(workers, copy)
                .await;
        });
        let job = Some(Job { ids, started: Instant::now(), task: AbortOnDropHandle::new(task) });
        match room {
            Room::Main => self.main = job,
            Room::Small => self.small = job,
        }
    }

    /// Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<Report> {
        let report = self.reports.recv().await?;
        if let Report::Ended(ids) = &report {
            for job in [&mut self.main, &mut self.small] {
                job.take_if(|job| Arc::ptr_eq(&job.ids, ids));
            }
        }
        Some(report)
    }

    /// Returns once the connections have cancelled what they were waiting for.
    pub(crate) async fn stop(self) {
        for Job { task, .. } in [self.main, self.small].into_iter().flatten() {
            task.abort();
            let _ = task.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tables_share_a_snapshot_and_a_large_one_has_its_own() {
        let large = 2 * GROUP_PAGES;
        let cases: [(Room, &[u64], &[usize]); 5] = [
            (Room::Main, &[large, 5, 0], &[2, 1]),
            (Room::Main, &[large, large], &[0]),
            (Room::Small, &[SMALL_PAGES, 1, 1], &[1, 2]),
            (Room::Small, &[large], &[]),
            (Room::Main, &[], &[]),
        ];
        for (room, pages, group) in cases {
            assert_eq!(
                room.choose(pages.iter().copied().zip(0..).collect::<Vec<(_, usize)>>()),
                group
            );
        }
        assert_eq!(
            Room::Main.choose(Vec::from_iter((0..500).rev().map(|n| (1, n)))),
            Vec::from_iter(0..100)
        );
    }
}
