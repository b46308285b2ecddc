//! The requests of consumer groups, on their way to the core that coordinates each group.
//!
//! A request for one group goes there whole, and that core encodes its reply. One that names several
//! groups is a task, which asks for each and puts the answers together. A group that a request names
//! twice is answered once, so that no reply is larger than the groups themselves.

use indexmap::IndexMap;
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::{HandlerContext, Pending, RequestId, Task, in_windows};
use crate::broker::catalog::Catalog;
use crate::broker::coordinator::group::{Caller, Coordinator, Reply, Request};
use crate::broker::coordinator::{Call, Recipient};
use crate::broker::ids::Target;
use crate::broker::shard::Outbox;
use crate::cluster::controller::{Change, NewTopic, OFFSETS_TOPIC};
use crate::io::random::{self, HashSet};
use crate::protocol::frame::RequestHeader;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Identity, Operation, ResourceType, Rights};

/// How many of a request's groups are asked at once.
const WINDOW: usize = 64;
/// A consumer that asks for no more offsets than this does not wait for readers of whole groups.
const FEW_OFFSETS: usize = 256;

/// The group's coordinator, for a request that may go there.
pub fn route(request: &Request, identity: &Identity, catalog: &Catalog) -> Result<Target, ErrorCode> {
    identity.check(catalog.image.acls(), request.operation(), ResourceType::Group, request.group_id())?;
    catalog.coordinator_of(OFFSETS_TOPIC, request.group_id())
}

pub fn forward(
    request: Request,
    caller: Caller,
    header: RequestHeader,
    id: RequestId,
    cx: &mut HandlerContext,
    outbox: &mut Outbox,
) -> Pending {
    let identity = caller.identity.as_ref().expect("a client's request has one");
    match route(&request, identity, cx.catalog.load()) {
        Err(code) => Pending::Task(Some(request.refuse(code).encode(header, &cx.metrics))),
        Ok(Target { owner, key }) => {
            let pending = if request.may_wait() { Pending::Rebalance } else { Pending::Task(None) };
            let recipient = Some(Recipient::Answer(id.reply_to(0), Some(header)));
            let call = Call::<Coordinator> { request: (request, caller), recipient };
            outbox.send(owner, call.into_command(key).into());
            pending
        }
    }
}

/// Makes a coordinators' topic when the first client looks for one of them.
pub async fn ensure_internal_topic(task: &Task, name: &str) -> Result<(), ApiError> {
    let exists = || task.context.catalog().by_name(name.as_bytes()).is_ok();
    if exists() {
        return Ok(());
    }
    let topic = NewTopic::named(name.into(), random::uuid()).with_defaults(&task.context.catalog().settings);
    let mut created = task.context.change(Change::CreateTopics(vec![topic]), false).await;
    if exists() {
        return Ok(());
    }
    let why = created.remove(0).err().and_then(|error| error.message);
    let message = format!("{name} cannot be created: {}", why.as_deref().unwrap_or("see the broker's log"));
    tracing::warn!(target: "spool::repeated", "{message}");
    Err(ApiError::new(ErrorCode::CoordinatorNotAvailable, message))
}

type Routed = (Result<Target, ErrorCode>, Request);

async fn ask_all(task: &Task, requests: Vec<Routed>) -> Vec<Reply> {
    let is_small = match &requests[..] {
        [(_, Request::FetchOffsets(OffsetFetchRequestGroup { topics: Some(topics), .. }, _))] => {
            topics.iter().map(|topic| topic.partition_indexes.len()).sum::<usize>() <= FEW_OFFSETS
        }
        _ => false,
    };
    let asked = requests.into_iter().map(|(target, request)| match target {
        Ok(target) => Ok(task.context.ask_coordinator::<Coordinator>(target, (request, task.caller()))),
        Err(code) => Err(Box::new(request.refuse(code))),
    });
    let replies = in_windows(WINDOW, asked);
    let replies = if is_small { replies.await } else { task.context.alone(replies).await };
    replies.into_iter().map(|reply| reply.unwrap_or_else(|refusal| *refusal)).collect()
}

async fn ask_each_group(task: &Task, requests: impl Iterator<Item = Request>) -> impl Iterator<Item = Reply> {
    let mut by_group = IndexMap::new();
    requests.for_each(|request| _ = by_group.entry(request.group_id().to_owned()).or_insert(request));
    let catalog = task.context.catalog();
    let routed = by_group.into_values().map(|request| (route(&request, &task.identity, &catalog), request));
    ask_all(task, routed.collect()).await.into_iter()
}

fn operations(rights: &Rights, group: &str, is_asked: bool, error_code: i16) -> i32 {
    if is_asked && error_code == 0 { rights.operations(ResourceType::Group, group) } else { i32::MIN }
}

pub async fn describe_groups(task: &Task, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let rights = task.rights();
    let groups = ask_each_group(task, request.groups.into_iter().map(Request::Describe)).await.map(|reply| {
        let Reply::Describe(mut group) = reply else { unreachable!("a reply is of its request's kind") };
        group.authorized_operations =
            operations(&rights, &group.group_id, request.include_authorized_operations, group.error_code);
        group
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

pub async fn describe_consumer_groups(
    task: &Task,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let rights = task.rights();
    let replies = ask_each_group(task, request.group_ids.into_iter().map(Request::DescribeConsumers)).await;
    let groups = replies.map(|reply| {
        let Reply::DescribeConsumers(mut group) = reply else {
            unreachable!("a reply is of its request's kind")
        };
        group.authorized_operations =
            operations(&rights, &group.group_id, request.include_authorized_operations, group.error_code);
        group
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

pub async fn delete_groups(task: &Task, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let results =
        ask_each_group(task, request.groups_names.into_iter().map(Request::Delete)).await.map(|reply| {
            let Reply::Delete(result) = reply else { unreachable!("a reply is of its request's kind") };
            result
        });
    DeleteGroupsResponse::default().with_results(results.collect())
}

/// The groups that this broker coordinates. Those of an offline partition are left out, so that the others
/// can still be listed.
pub async fn list_groups(task: &Task, request: ListGroupsRequest) -> ListGroupsResponse {
    let catalog = task.context.catalog();
    let targets = catalog.coordinators(OFFSETS_TOPIC);
    let filter = |names: &[StrBytes]| HashSet::from_iter(names.iter().map(|name| name.trim().to_lowercase()));
    let (states, types) = (filter(&request.states_filter), filter(&request.types_filter));
    let passes =
        |filter: &HashSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_lowercase());
    let (mut groups, rights) = (Vec::new(), task.rights());
    let sees_all = rights.may_on_cluster(Operation::Describe);
    for reply in ask_all(task, targets.map(|target| (Ok(target), Request::List)).collect()).await {
        let Reply::List(list) = reply else { unreachable!("a reply is of its request's kind") };
        if list.error_code != 0 {
            return list;
        }
        groups.extend(list.groups.into_iter().filter(|group| {
            passes(&states, &group.group_state)
                && passes(&types, &group.group_type)
                && (sees_all || rights.may(Operation::Describe, ResourceType::Group, &group.group_id))
        }));
    }
    ListGroupsResponse::default().with_groups(groups)
}

pub async fn fetch_offsets(task: &Task, mut request: OffsetFetchRequest) -> OffsetFetchResponse {
    if task.version() < 8 {
        let topics = request.topics.as_ref().map(|topics| {
            let topic = |old: &offset_fetch_request::OffsetFetchRequestTopic| {
                OffsetFetchRequestTopics::default()
                    .with_name(old.name.clone())
                    .with_partition_indexes(old.partition_indexes.clone())
            };
            topics.iter().map(topic).collect()
        });
        request.groups = vec![
            OffsetFetchRequestGroup::default().with_group_id(request.group_id.clone()).with_topics(topics),
        ];
    }
    let require_stable = request.require_stable;
    let groups = std::mem::take(&mut request.groups)
        .into_iter()
        .map(move |group| Request::FetchOffsets(group, require_stable));
    let mut groups = ask_each_group(task, groups).await.map(|reply| {
        let Reply::FetchOffsets(group) = reply else { unreachable!("a reply is of its request's kind") };
        group
    });
    match task.version() {
        8.. => OffsetFetchResponse::default().with_groups(groups.collect()),
        version => of_one_group(groups.next().expect("there is one group"), request, version),
    }
}

/// The reply of the versions that ask for one group.
fn of_one_group(
    group: OffsetFetchResponseGroup,
    request: OffsetFetchRequest,
    version: i16,
) -> OffsetFetchResponse {
    let partition = |index| OffsetFetchResponsePartition::default().with_partition_index(index);
    let topic =
        |name, partitions| OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions);
    // Version 1 can report an error only for each partition.
    if version < 2 && group.error_code != 0 {
        let failed = |index| partition(index).with_committed_offset(-1).with_error_code(group.error_code);
        let topics = request.topics.into_iter().flatten();
        let topics =
            topics.map(|asked| topic(asked.name, asked.partition_indexes.into_iter().map(failed).collect()));
        return OffsetFetchResponse::default().with_topics(topics.collect());
    }
    let topics = group.topics.into_iter().map(|found| {
        let partitions = found.partitions.into_iter().map(|found| {
            partition(found.partition_index)
                .with_committed_offset(found.committed_offset)
                .with_committed_leader_epoch(found.committed_leader_epoch)
                .with_metadata(found.metadata)
                .with_error_code(found.error_code)
        });
        topic(found.name, partitions.collect())
    });
    OffsetFetchResponse::default().with_error_code(group.error_code).with_topics(topics.collect())
}
