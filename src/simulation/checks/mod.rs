//! The rules that a run must keep. The clients and the faults check some as they go, and this module checks the rest
//! against the history, once the run is over.

mod partition;

use std::collections::BTreeMap;

use super::history::{Ending, History, TransactionId};
use super::io::{now, thread};
use super::plan::Plan;
use crate::io::clock::Duration;
use partition::PartitionCheck;

/// How long the cluster may take over anything, once no fault is in force.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// A record that was acknowledged or read is in every replica, at its offset.
    RecordsSurvive,
    /// Only retention and DeleteRecords move the start of a log.
    LogStartIsJustified,
    /// Deleted keys, records, groups and topics do not come back.
    DeletedStaysDeleted,
    NoDuplicates,
    /// A producer's batches are taken in order from the first on.
    ProducerOrder,
    /// A transaction has one outcome everywhere, and that is the one its producer was told or asked for.
    TransactionsAreAtomic,
    OffsetCommitsSurvive,
    TopicsSurvive,
    GroupsSkipNothing,
    ReplicasAgreeOnEpochs,
    OneLeaderPerEpoch,
    /// Without a command, every partition with an intact copy serves again and every replica catches up.
    ServesAgain,
    DamageIsRepaired,
    /// A partition that may lack records stays offline, and is named, until a command gives them up.
    LossNeedsACommand,
    /// No node joins, follows or dials another cluster, or founds one by accident or in silence.
    ClustersStayApart,
    UnknownFoldersStay,
    NoExitWithoutCause,
    NoUnexpectedError,
    RepliesAreWellFormed,
}

/// Ends the run.
#[track_caller]
pub fn broken(rule: Rule, why: String) -> ! {
    panic!("broke {rule:?}: {why}")
}

/// Repeats `attempt` until it succeeds. If it never does, `rule` is broken for the reason of its last failure.
#[track_caller]
pub fn eventually<T, E: std::fmt::Display>(rule: Rule, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let (start, mut pause) = (now(), Duration::from_millis(10));
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(why) if now() > start + PATIENCE => broken(rule, format!("for {PATIENCE:?}, {why}")),
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 3 / 2).min(Duration::from_millis(500));
    }
}

/// Whether each transaction was seen to be committed, and where.
#[derive(Default)]
struct Outcomes(BTreeMap<TransactionId, (bool, String)>);

impl Outcomes {
    fn observe(
        &mut self,
        history: &History,
        id: TransactionId,
        is_committed: bool,
        place: impl Fn() -> String,
    ) {
        let word = |is_committed| if is_committed { "committed" } else { "aborted" };
        let ending = history.transactions[id.0].ending;
        if ending == if is_committed { Ending::NeverCommitted } else { Ending::CommitAcknowledged } {
            let why = format!("{id:?} is {ending:?}, and is {} in {}", word(is_committed), place());
            broken(Rule::TransactionsAreAtomic, why);
        }
        let (first, first_place) = self.0.entry(id).or_insert_with(|| (is_committed, place()));
        if *first != is_committed {
            let why = format!("{id:?} is {} in {first_place}, and not in {}", word(*first), place());
            broken(Rule::TransactionsAreAtomic, why);
        }
    }
}

pub fn check_history(history: &History, plan: &Plan) {
    for ((topic_id, index, epoch), leaders) in &history.leaders {
        if leaders.len() > 1 {
            broken(Rule::OneLeaderPerEpoch, format!("{leaders:?} lead {topic_id}-{index} in epoch {epoch}"));
        }
    }
    let mut outcomes = Outcomes::default();
    for partition in history.partitions.keys() {
        PartitionCheck::new(history, plan, *partition).run(&mut outcomes);
    }
    check_groups(history, &mut outcomes);
}

fn check_groups(history: &History, outcomes: &mut Outcomes) {
    for (node, name, state) in &history.audited_groups {
        if let Some(id) = history.transactions.iter().position(|it| it.group.as_ref() == Some(name)) {
            outcomes
                .observe(history, TransactionId(id), state.is_some(), || format!("{name} on node {node}"));
        } else if let Some(group) = history.groups.get(name)
            && *state != group.acknowledged
            && !group.unanswered.contains(state)
        {
            let rule = if group.acknowledged.is_none() {
                Rule::DeletedStaysDeleted
            } else {
                Rule::OffsetCommitsSurvive
            };
            broken(
                rule,
                format!("node {node} has {state:?} for {name}, and {:?} is acknowledged", group.acknowledged),
            );
        }
    }
}
