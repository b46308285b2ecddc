//! Spreads items (partitions) evenly over places (brokers), with the fewest changes.
//!
//! This is a minimum-cost flow, solved by shortest paths over the places alone. It starts from a cheapest legal
//! choice, and each step passes one unit down the cheapest chain of swaps from a fuller place to an emptier one.
//! So every state is the cheapest for its loads, and once no chain helps, the loads are the most even.

use std::collections::BTreeSet;

/// An item takes `count` of the `allowed` places, in at least `span` racks. A place that it never `had` costs 1.
pub struct Item<'a> {
    pub had: Vec<usize>,
    pub allowed: &'a [usize],
    pub count: usize,
    pub span: usize,
}

/// Returns each item's places. `racks` has each place's rack. Without `may_pay`, only swaps that cost nothing are made.
pub fn spread(racks: &[usize], items: &[Item], may_pay: bool) -> Vec<Vec<usize>> {
    let mut state = State {
        racks,
        items,
        held: Vec::new(),
        loads: vec![0; racks.len()],
        swaps: vec![vec![BTreeSet::new(); racks.len()]; racks.len()],
        may_pay,
    };
    items.iter().flat_map(|item| &item.had).for_each(|&place| state.loads[place] += 1);
    (0..items.len()).for_each(|index| state.place_first(index));
    while let Some(chain) = state.best_chain() {
        for (index, from, to) in chain {
            state.list_swaps(index, false);
            state.held[index].iter_mut().filter(|place| **place == from).for_each(|place| *place = to);
            state.loads[from] -= 1;
            state.loads[to] += 1;
            state.list_swaps(index, true);
        }
    }
    state.held
}

struct State<'a> {
    racks: &'a [usize],
    items: &'a [Item<'a>],
    held: Vec<Vec<usize>>,
    loads: Vec<i64>,
    /// From each place to each other: the cost and the index of every item that could make that swap.
    swaps: Vec<Vec<BTreeSet<(i8, u32)>>>,
    may_pay: bool,
}

impl State<'_> {
    /// Whether `places` can still be filled up to a choice with `item.span` different racks.
    fn spans(&self, item: &Item, places: &[usize]) -> bool {
        let repeats =
            |at: &usize| places[..*at].iter().any(|&one| self.racks[one] == self.racks[places[*at]]);
        (0..places.len()).filter(repeats).count() <= item.count - item.span
    }

    /// The legal choices form a matroid, so taking the cheapest places first gives a cheapest one.
    fn place_first(&mut self, index: usize) {
        let item = &self.items[index];
        item.had.iter().for_each(|&place| self.loads[place] -= 1);
        let (mut candidates, mut held) = (item.allowed.to_vec(), Vec::new());
        candidates.sort_by_key(|place| (!item.had.contains(place), self.loads[*place], *place));
        for place in candidates {
            held.push(place);
            if held.len() > item.count || !self.spans(item, &held) {
                held.pop();
            }
        }
        assert_eq!(held.len(), item.count, "an item asks for more places or racks than it is allowed");
        held.iter().for_each(|&place| self.loads[place] += 1);
        self.held.push(held);
        self.list_swaps(index, true);
    }

    /// Adds the swaps that an item can make now to `swaps`, or removes them.
    fn list_swaps(&mut self, index: usize, is_entering: bool) {
        let (item, mut trial) = (&self.items[index], self.held[index].clone());
        for (at, &from) in self.held[index].iter().enumerate() {
            for &to in item.allowed.iter().filter(|to| !self.held[index].contains(to)) {
                let cost = i8::from(item.had.contains(&from)) - i8::from(item.had.contains(&to));
                trial[at] = to;
                if !is_entering {
                    self.swaps[from][to].remove(&(cost, index as u32));
                } else if (self.may_pay || cost == 0) && self.spans(item, &trial) {
                    self.swaps[from][to].insert((cost, index as u32));
                }
            }
            trial[at] = from;
        }
    }

    /// The swaps, each an item and two places, that help evenness most, or else lower the cost.
    fn best_chain(&self) -> Option<Vec<(usize, usize, usize)>> {
        // By Bellman and Ford, from all places at once. A label is the negated load at the chain's start, its cost
        // and its length. Of equal chains only the shortest is sure to be legal if it swaps an item twice.
        let mut labels: Vec<(i64, i64, usize)> = self.loads.iter().map(|load| (-load, 0, 0)).collect();
        let mut last_swaps = vec![None; labels.len()];
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (from, swaps) in self.swaps.iter().enumerate() {
                for (to, &(cost, index)) in
                    swaps.iter().enumerate().filter_map(|(to, s)| Some((to, s.first()?)))
                {
                    let label = (labels[from].0, labels[from].1 + i64::from(cost), labels[from].2 + 1);
                    if label < labels[to] {
                        assert!(label.2 < labels.len(), "a cycle of swaps would lower the cost");
                        (labels[to], has_changed) = (label, true);
                        last_swaps[to] = Some((index as usize, from, to));
                    }
                }
            }
        }
        let change = |end: usize| (labels[end].0 + self.loads[end] + 1, labels[end].1);
        let end = (0..labels.len()).min_by_key(|&end| change(end)).filter(|&end| change(end) < (0, 0))?;
        Some(std::iter::successors(last_swaps[end], |&(_, from, _)| last_swaps[from]).collect())
    }
}
