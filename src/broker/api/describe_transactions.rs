//! DescribeTransactions and ListTransactions.

use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::*;

use super::transactions::ask;
use super::{Encoded, Task, text};
use crate::broker::coordinator::group::compile_pattern;
use crate::broker::coordinator::transaction::{Answer, Coordinator, Request, State, Transaction};
use crate::cluster::controller::TRANSACTIONS_TOPIC;
use crate::io::random::HashSet;
use crate::io::wall_clock_ms;
use crate::protocol::{ErrorCode, extension};
use crate::security::{Operation, ResourceType, Rights};

/// Kafka knows these states too. No id is ever seen in them.
const UNUSED_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

fn name_of(state: State) -> String {
    format!("{state:?}")
}

/// An id that is named twice is answered once, so that no reply is larger than the ids themselves.
pub async fn describe_transactions(
    task: &Task,
    mut request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let (mut seen, mut states, rights) = (HashSet::default(), Vec::new(), task.rights());
    request.transactional_ids.retain(|id| seen.insert(id.clone()));
    for id in request.transactional_ids {
        let reply = match rights.check(Operation::Describe, ResourceType::TransactionalId, &id) {
            Ok(()) => ask(task, Request::Describe(id.as_str().into())).await,
            Err(code) => Err(code),
        };
        let described = TransactionState::default().with_transactional_id(id);
        states.push(match reply {
            Ok(Answer::Transactions(mut found)) => describe(described, found.remove(0).1, &rights),
            other => described.with_error_code(other.err().unwrap_or(ErrorCode::UnknownServerError).code()),
        });
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

fn describe(described: TransactionState, transaction: Transaction, rights: &Rights) -> TransactionState {
    let visible = transaction.partitions.into_iter().filter(|(topic, _)| rights.sees_topic(topic));
    let topics = visible.map(|(topic, indexes)| {
        TopicData::default().with_topic(TopicName(text(topic))).with_partitions(Vec::from_iter(indexes))
    });
    described
        .with_transaction_state(text(name_of(transaction.state)))
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.started_at)
        .with_producer_id(transaction.producer.id.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(topics.collect())
}

pub async fn list_transactions(task: &Task, request: ListTransactionsRequest) -> Encoded {
    let (catalog, reply) = (task.context.catalog(), ListTransactionsResponse::default());
    if extension::is_asked(&request.unknown_tagged_fields) {
        let reply = reply.with_unknown_tagged_fields(super::extension::coordinated(task).await);
        return task.encode_on_worker(move || reply).await;
    }
    let list = async {
        let mut all = Vec::new();
        for target in catalog.coordinators(TRANSACTIONS_TOPIC) {
            let answer = task.context.ask_coordinator::<Coordinator>(target, Request::List).await;
            let Ok(Answer::Transactions(found)) = answer else {
                let loading = reply.with_error_code(ErrorCode::CoordinatorLoadInProgress.code());
                return task.encoder().encode_reply(&loading);
            };
            all.extend(found);
        }
        let rights = task.rights();
        task.encode_on_worker(move || select(request, all, &rights)).await
    };
    task.context.alone(list).await
}

fn select(
    request: ListTransactionsRequest,
    all: Vec<(std::sync::Arc<str>, Transaction)>,
    rights: &Rights,
) -> ListTransactionsResponse {
    let reply = ListTransactionsResponse::default();
    let pattern = request.transactional_id_pattern.filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(|pattern| compile_pattern(&pattern)).transpose() else {
        return reply.with_error_code(ErrorCode::InvalidRegularExpression.code());
    };
    let filters: HashSet<_> = request.state_filters.iter().map(|name| name.as_str()).collect();
    let is_known = |name: &str| {
        UNUSED_STATES.contains(&name) || State::ALL.into_iter().any(|state| name_of(state) == name)
    };
    let producers: HashSet<_> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let now = wall_clock_ms();
    let listed = all.into_iter().filter(|(id, transaction)| {
        (filters.is_empty() || filters.contains(name_of(transaction.state).as_str()))
            && (producers.is_empty() || producers.contains(&transaction.producer.id))
            && (request.duration_filter < 0
                || now.saturating_sub(transaction.started_at) > request.duration_filter)
            && rights.may(Operation::Describe, ResourceType::TransactionalId, id)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(id.as_bytes()))
    });
    let listed = listed.map(|(id, transaction)| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(TransactionalId(text(&*id)))
            .with_producer_id(transaction.producer.id.into())
            .with_transaction_state(text(name_of(transaction.state)))
    });
    let unknown = filters.iter().filter(|name| !is_known(name)).map(|name| text(*name));
    reply.with_unknown_state_filters(unknown.collect()).with_transaction_states(listed.collect())
}
