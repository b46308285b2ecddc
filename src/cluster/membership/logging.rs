//! Logs changes to the cluster's brokers, voters and feature level.

use crate::cluster::metadata::{Image, VoterState};

pub(super) fn level(before: &Image, after: &Image) {
    let level = after.level();
    if before.index > 0 && before.level() < level {
        tracing::info!(
            "the cluster's feature level is now {level}; no earlier release opens its data any more"
        );
    }
}

pub(super) fn changes(before: &Image, after: &Image) {
    if after.members().count() == 1 && before.members().count() == 1 {
        return;
    }
    for broker in after.brokers() {
        let (id, epoch) = (broker.id, broker.epoch);
        match before.broker(id).filter(|earlier| earlier.epoch == epoch).map(|earlier| earlier.fenced) {
            None => tracing::info!("broker {id} has registered, with epoch {epoch}"),
            Some(false) if broker.fenced => tracing::info!("broker {id} is fenced"),
            Some(true) if !broker.fenced => tracing::info!("broker {id} is no longer fenced"),
            Some(_) => {}
        }
    }
    for broker in before.brokers().filter(|broker| after.broker(broker.id).is_none()) {
        tracing::info!("broker {} is unregistered", broker.id);
    }
    if !before.voters().map(|voter| voter.raft_id).eq(after.voters().map(|voter| voter.raft_id)) {
        voters(after);
    }
}

pub(super) fn voters(image: &Image) {
    let mut ids: Vec<_> = image.voters().map(|voter| voter.node_id).collect();
    ids.sort_unstable();
    if ids.len() == 2 && image.members().all(|member| member.voter_state != VoterState::PendingVoter) {
        tracing::warn!("the voters are {ids:?}: two voters survive no failure, so add a third or remove one");
    } else if image.members().count() > 1 {
        tracing::info!("the voters are {ids:?}");
    }
}
