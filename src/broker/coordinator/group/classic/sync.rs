//! The second phase of a rebalance: the leader brings the assignments, and each member gets its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{Classic, MEMBER_BYTES, State};
use crate::broker::coordinator::group::step::Step;
use crate::broker::coordinator::group::{Reply, Waiter, text};
use crate::protocol::ErrorCode;

impl Classic {
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
        waiter: Waiter,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let agrees = |asked: Option<&str>, actual: &Option<String>| {
            asked.is_none_or(|asked| Some(asked) == actual.as_deref())
        };
        let is_consistent = agrees(request.protocol_type.as_deref(), &self.protocol_type)
            && agrees(request.protocol_name.as_deref(), &self.protocol);
        let (state, id) = (self.state, request.member_id.as_str());
        let member = self.current_member(id, request.group_instance_id.as_deref(), request.generation_id)?;
        if !is_consistent {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        if state == State::PreparingRebalance {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.presence.owes_sync = false;
        if let Some(earlier) = member.presence.syncing.replace(waiter) {
            step.reply(earlier, Reply::sync_error(ErrorCode::RebalanceInProgress));
        }
        if state == State::Stable {
            self.answer_sync(id, step);
        } else if self.leader.as_deref() == Some(id) {
            self.take_assignments(request, step);
        }
        Ok(())
    }

    fn take_assignments(&mut self, request: &SyncGroupRequest, step: &mut Step) {
        let given: BTreeMap<_, _> =
            request.assignments.iter().map(|given| (given.member_id.as_str(), &given.assignment)).collect();
        let bytes = given.values().map(|assignment| assignment.len()).sum();
        // However short memory is, a group may have assignments of the size of its subscriptions.
        let granted = self.members.values().map(|member| MEMBER_BYTES + member.offer.bytes()).sum();
        if step.check_room(bytes, granted).is_err() {
            self.dismiss_waiters(ErrorCode::UnknownServerError, step.effects);
            self.resume(step);
            return self
                .start_rebalance(format_args!("its assignments of {bytes} bytes are too large"), step);
        }
        for (id, member) in &mut self.members {
            member.assignment =
                given.get(id.as_str()).map_or(Bytes::new(), |bytes| Bytes::copy_from_slice(bytes));
        }
        self.enter(State::Stable, step);
        step.store_classic(Some(self));
        step.note(format_args!(
            "generation {} is stable, with {} members",
            self.generation,
            self.members.len()
        ));
        for id in self.members.keys().cloned().collect::<Vec<_>>() {
            self.answer_sync(&id, step);
        }
    }

    fn answer_sync(&mut self, id: &str, step: &mut Step) {
        let Some(member) = self.members.get_mut(id) else { return };
        let Some(waiter) = member.presence.syncing.take() else { return };
        let reply = SyncGroupResponse::default()
            .with_protocol_type(self.protocol_type.as_deref().map(text))
            .with_protocol_name(self.protocol.as_deref().map(text))
            .with_assignment(member.assignment.clone());
        step.reply(waiter, Reply::Sync(reply));
        member.renew_session(step);
    }
}
