//! Counts changes, for metrics.

/// How many rows came by each operation, and how many of their values were rescued.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub copied: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    pub truncates: u64,
    pub rescued_values: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.copied += more.copied;
        self.inserted += more.inserted;
        self.updated += more.updated;
        self.deleted += more.deleted;
        self.truncates += more.truncates;
        self.rescued_values += more.rescued_values;
    }
}
