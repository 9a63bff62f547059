//! Sorts keys, and skips ahead among sorted ones.

use super::key::Key;

/// The positions of `keys`, in the order of the keys.
pub(super) fn sorted_order(keys: &[Key]) -> Vec<u32> {
    let mut order: Vec<(u64, u32)> = keys.iter().map(|key| key.high).zip(0..).collect();
    order.sort_unstable_by_key(|&(high, _)| high);
    for tied in order.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
        tied.sort_unstable_by_key(|&(_, position)| (keys[position as usize].low, position));
    }
    order.into_iter().map(|(_, position)| position).collect()
}

/// As [`sorted_order`], and the keys in that order.
pub(crate) fn sorted(keys: &[Key]) -> (Vec<u32>, Vec<Key>) {
    let order = sorted_order(keys);
    let sorted = order.iter().map(|&position| keys[position as usize]).collect();
    (order, sorted)
}

/// The first position after `start` that is not `before`, in time logarithmic in the distance.
pub(crate) fn gallop(start: usize, end: usize, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut step) = (start, 1);
    while low + step < end && before(low + step) {
        low += step;
        step *= 2;
    }
    let mut high = end.min(low + step);
    while high - low > 1 {
        let middle = low + (high - low) / 2;
        if before(middle) { low = middle } else { high = middle }
    }
    high
}
