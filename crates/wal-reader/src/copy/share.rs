//! Divides a copy's work among its workers, and each worker's into short statements. It does no I/O.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use waldelta_model::Oid;

const MOST_PAGES: u64 = 1 << 13;
const MOST_ROWS: u64 = 1 << 16;
const MOST_KEYS: usize = 5000;

/// Some rows of one leaf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    Pages {
        leaf: Oid,
        pages: Range<u64>,
    },
    /// The rows that have one of these texts in the columns, which an index has.
    Keys {
        leaf: Oid,
        columns: Arc<[String]>,
        keys: Vec<Vec<String>>,
    },
}

impl Task {
    pub(super) fn leaf(&self) -> Oid {
        let (Self::Pages { leaf, .. } | Self::Keys { leaf, .. }) = self;
        *leaf
    }

    /// In pages. A key may cost one.
    pub(super) fn size(&self) -> u64 {
        match self {
            Self::Pages { pages, .. } => pages.end - pages.start,
            Self::Keys { keys, .. } => keys.len() as u64,
        }
    }

    /// Takes away its first `size`, and returns that.
    fn split(&mut self, size: u64) -> Self {
        let size = size.min(self.size());
        match self {
            Self::Pages { leaf, pages } => {
                pages.start += size;
                Self::Pages { leaf: *leaf, pages: pages.start - size..pages.start }
            }
            Self::Keys { leaf, columns, keys } => {
                let keys = keys.split_off(keys.len() - size as usize);
                Self::Keys { leaf: *leaf, columns: columns.clone(), keys }
            }
        }
    }
}

/// One worker's tasks.
#[derive(Debug)]
pub(super) struct Share {
    tasks: VecDeque<Task>,
    /// How many pages the next statement reads.
    step: u64,
}

impl Share {
    /// Shares of about the same size, in the order of the tasks. Neighbouring pages stay together, since
    /// their keys mostly are close.
    pub(super) fn divide(tasks: Vec<Task>, workers: u64, step: u64) -> Vec<Self> {
        let (total, mut given): (u64, _) = (tasks.iter().map(Task::size).sum(), 0);
        let mut rest = Self { tasks: tasks.into_iter().filter(|it| it.size() > 0).collect(), step };
        let share = |worker: u64| {
            let mut tasks = VecDeque::new();
            while let Some(task) = rest.take(total * worker / workers - given) {
                given += task.size();
                tasks.push_back(task);
            }
            Self { tasks, step: step.clamp(1, MOST_PAGES) }
        };
        (1..=workers).map(share).collect()
    }

    fn take(&mut self, most: u64) -> Option<Task> {
        let task = self.tasks.front_mut().filter(|_| most > 0)?.split(most);
        self.tasks.pop_front_if(|rest| rest.size() == 0);
        Some(task)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub(super) fn next_statement(&mut self) -> Option<Task> {
        let is_by_key = matches!(self.tasks.front()?, Task::Keys { .. });
        self.take(if is_by_key { MOST_KEYS as u64 } else { self.step })
    }

    /// The last statement read `pages` with `rows`. The next is to take about as long as `wanted`.
    pub(super) fn note_pace(&mut self, pages: u64, rows: u64, took: Duration, wanted: Duration) {
        if took > wanted || rows > 2 * MOST_ROWS {
            self.step = self.step.min(pages).div_ceil(2);
        } else if took < wanted / 2 && rows < MOST_ROWS && pages == self.step {
            self.step = (self.step * 2).min(MOST_PAGES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_read_once_and_in_order() {
        let pages = |leaf, pages| Task::Pages { leaf, pages };
        let shares = Share::divide(vec![pages(1, 2..9), pages(2, 0..0), pages(3, 0..3)], 2, 3);
        let statements =
            |mut share: Share| Vec::from_iter(std::iter::from_fn(|| share.next_statement()));
        assert_eq!(
            Vec::from_iter(shares.into_iter().map(statements)),
            [vec![pages(1, 2..5), pages(1, 5..7)], vec![pages(1, 7..9), pages(3, 0..3)]]
        );
    }
}
