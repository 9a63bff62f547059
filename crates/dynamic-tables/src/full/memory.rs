//! Shares `sql.memory` among the operators of all queries.
//!
//! DataFusion's fair pool lets the operators that can spill, and the merges of what they spilled, fill it
//! to the last byte. An operator that cannot spill then fails, however little it needs, and whether that
//! happens depends on timing. So such an operator may always have a small share, even of a full pool.

use std::fmt;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

/// An operator that cannot spill is sure of the pool's size divided by this.
const SURE_SHARE: usize = 16;

#[derive(Debug)]
pub(super) struct SharedMemory {
    fair: FairSpillPool,
    sure_bytes: usize,
}

impl SharedMemory {
    pub(super) fn new(bytes: usize) -> Self {
        Self { fair: FairSpillPool::new(bytes), sure_bytes: bytes / SURE_SHARE }
    }
}

impl fmt::Display for SharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fair.fmt(f)
    }
}

impl MemoryPool for SharedMemory {
    fn name(&self) -> &str {
        self.fair.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.fair.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.fair.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.fair.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.fair.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let wanted = reservation.size().saturating_add(additional);
        if reservation.consumer().can_spill() || wanted > self.sure_bytes {
            return self.fair.try_grow(reservation, additional);
        }
        self.fair.grow(reservation, additional);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.fair.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.fair.memory_limit()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_operator_that_cannot_spill_gets_its_small_share_of_a_full_pool_and_no_more() {
        let pool: Arc<dyn MemoryPool> = Arc::new(SharedMemory::new(1600));
        let sort = MemoryConsumer::new("sort").with_can_spill(true).register(&pool);
        let sum = MemoryConsumer::new("sum").register(&pool);
        sort.try_grow(1600).unwrap();
        sum.try_grow(100).unwrap();
        assert!(sum.try_grow(1).is_err());
        assert!(sort.try_grow(1).is_err());
        sort.free();
        sum.try_grow(1500).unwrap();
    }
}
