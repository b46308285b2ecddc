//! `spool cluster`: its flags. All but `accept-loss` need only Kafka's admin requests, which any broker takes.

mod diagnosis;
mod leaders;
mod loss;
mod moving;
mod planner;
mod rebalance;
mod snapshot;
mod status;
mod throttle;
mod voters;

use clap::{Args, Subcommand, value_parser};

use super::Result;
use super::flags::Brokers;
use super::reset::Selection;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    brokers: Brokers,
}

#[derive(Subcommand)]
enum Command {
    /// Show the quorum, the feature level, the brokers, the partitions in trouble and the moves in progress
    Status,
    /// Give a vote to a node with the controller role, once it has caught up
    AddVoter {
        /// Its node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        node: i32,
        #[command(flatten)]
        wait: voters::Wait,
    },
    /// Take a node's vote away
    RemoveVoter {
        /// Its node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        node: i32,
    },
    /// Pass a voter's vote to another node, once that has caught up
    ReplaceVoter {
        /// The voter's node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        old: i32,
        /// The node.id of the one that takes its place
        #[arg(value_parser = value_parser!(i32).range(0..))]
        new: i32,
        #[command(flatten)]
        wait: voters::Wait,
    },
    #[command(flatten)]
    Move(rebalance::Goal),
    /// Undo the moves in progress, and remove their throttle
    Cancel,
    /// Hand partitions to their preferred leaders
    Elect {
        /// Only this topic, or some of its partitions; may be repeated
        #[arg(long, short, value_name = "TOPIC[:0,1,...]", value_parser = Selection::parse)]
        topic: Vec<Selection>,
        /// Give each partition that has no leader any live replica. The records that it lacks are lost
        #[arg(long, requires = "topic")]
        unclean: bool,
    },
    /// Go on without records that no replica has any more, and abort the transactions that are left open for good
    AcceptLoss(loss::Options),
    /// Forget a broker that is drained and stopped
    Unregister {
        /// Its node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        broker: i32,
    },
}

pub fn run(options: &Options) -> Result {
    let (client, json) = (&mut options.brokers.client()?, options.json);
    match &options.command {
        Command::Status => status::run(client, json),
        Command::AddVoter { node, wait } => voters::add(client, *node, wait, json),
        Command::RemoveVoter { node } => voters::remove(client, *node, json),
        Command::ReplaceVoter { old, new, wait } => voters::replace(client, *old, *new, wait, json),
        Command::Move(goal) => rebalance::run(client, goal, json),
        Command::Cancel => moving::cancel(client, json),
        Command::Elect { topic, unclean } => leaders::run(client, topic, *unclean, json),
        Command::AcceptLoss(options) => loss::run(client, options, json),
        Command::Unregister { broker } => voters::unregister(client, *broker, json),
    }
}
