//! A reply as a tree, read from its `Debug` form, less what two correct brokers may say differently:
//! the order of lists, the ids that they make up, the wording of errors, and spool's own settings.

use std::fmt;

use regex::bytes::Regex;

const NIL_ID: &str = "00000000-0000-0000-0000-000000000000";
const FREE_FIELDS: [&str; 9] = [
    "error_message",
    "batch_index_error_message",
    "documentation",
    "port",
    "log_dir",
    "usable_bytes",
    "cluster_id",
    "producer_id",
    "finalized_features_epoch",
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tree {
    Leaf(String),
    List(Vec<Tree>),
    Fields(Vec<(String, Tree)>),
}

impl Tree {
    pub fn of(reply: &impl fmt::Debug) -> Self {
        // Kafka writes the id of a member in base 64.
        const IDS: &str = r#"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(member_id: ")[0-9A-Za-z_-]{22}(")"#;
        thread_local!(static ID: Regex = Regex::new(IDS).unwrap());
        let text = format!("{reply:?}").replace(NIL_ID, "nil");
        let text = ID.with(|id| {
            String::from_utf8(id.replace_all(text.as_bytes(), &b"${2}id${3}"[..]).into()).unwrap()
        });
        Self::parse(&mut text.as_str())
    }

    fn parse(rest: &mut &str) -> Self {
        if eat(rest, "[") {
            let mut items = until(rest, "]", Self::parse);
            items.retain(|item| !item.is_own_setting());
            items.sort();
            return Self::List(items);
        }
        let word = word(rest);
        if eat(rest, "(") {
            return until(rest, ")", Self::parse).remove(0);
        }
        if !eat(rest, "{") {
            return Self::Leaf(word);
        }
        let mut fields = until(rest, "}", |rest| (self::word(rest), eat(rest, ":"), Self::parse(rest)));
        fields.retain(|(name, ..)| !FREE_FIELDS.contains(&name.as_str()));
        Self::Fields(fields.into_iter().map(|(name, _, value)| (name, value)).collect())
    }

    fn is_own_setting(&self) -> bool {
        let is_own = |name: &Self| matches!(name, Self::Leaf(name) if name.starts_with("\"spool."));
        matches!(self, Self::Fields(fields) if fields.iter().any(|(field, value)| field == "name" && is_own(value)))
    }

    /// The path to each place that differs, with what each tree has there.
    pub fn differences(&self, other: &Self) -> Vec<(String, String, String)> {
        match (self, other) {
            _ if self == other => Vec::new(),
            (Self::Fields(ours), Self::Fields(theirs))
                if ours.iter().map(|f| &f.0).eq(theirs.iter().map(|f| &f.0)) =>
            {
                let below = |((name, ours), (_, theirs)): (&(String, Self), &(String, Self))| {
                    let found = ours.differences(theirs).into_iter();
                    found
                        .map(|(path, ours, theirs)| (format!(".{name}{path}"), ours, theirs))
                        .collect::<Vec<_>>()
                };
                ours.iter().zip(theirs).flat_map(below).collect()
            }
            (Self::List(ours), Self::List(theirs)) if ours.len() == theirs.len() => {
                let own = |all: &[Self], others: &[Self]| {
                    all.iter().filter(|item| !others.contains(item)).cloned().collect::<Vec<_>>()
                };
                let (only_ours, only_theirs) = (own(ours, theirs), own(theirs, ours));
                let (ours, theirs) = if only_ours.len() == only_theirs.len() && !only_ours.is_empty() {
                    (&only_ours, &only_theirs)
                } else {
                    (ours, theirs)
                };
                ours.iter().zip(theirs).flat_map(|(ours, theirs)| ours.differences(theirs)).collect()
            }
            // Long lists would be cut before they differ.
            (Self::List(ours), Self::List(theirs)) => {
                let own = |all: &[Self], others: &[Self]| {
                    let own = all.iter().filter(|item| !others.contains(item)).cloned().collect();
                    format!("{} items, with {:.400}", all.len(), Self::List(own).to_string())
                };
                vec![(String::new(), own(ours, theirs), own(theirs, ours))]
            }
            _ => vec![(
                String::new(),
                format!("{:.200}", self.to_string()),
                format!("{:.200}", other.to_string()),
            )],
        }
    }
}

fn eat(rest: &mut &str, mark: &str) -> bool {
    rest.trim_start().strip_prefix(mark).map(|after| *rest = after).is_some()
}

fn until<T>(rest: &mut &str, end: &str, item: impl Fn(&mut &str) -> T) -> Vec<T> {
    let mut items = Vec::new();
    while !eat(rest, end) {
        items.push(item(rest));
        eat(rest, ",");
    }
    items
}

/// A name, a number or a quoted string.
fn word(rest: &mut &str) -> String {
    let (text, mut is_quoted, mut is_escaped) = (rest.trim_start(), false, false);
    let end = text.find(|c| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        !is_quoted && " ,:(){}[]".contains(c)
    });
    let (word, after) = text.split_at(end.unwrap_or(text.len()));
    *rest = after;
    word.to_owned()
}

impl fmt::Display for Tree {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Leaf(word) => out.write_str(word),
            Self::List(items) => {
                write!(out, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(" "))
            }
            Self::Fields(fields) => write!(
                out,
                "{{{}}}",
                fields.iter().map(|(_, value)| value.to_string()).collect::<Vec<_>>().join(" ")
            ),
        }
    }
}

#[test]
fn a_difference_is_found_at_its_path_and_order_is_none() {
    use kafka_protocol::messages::DeleteGroupsResponse;
    use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
    let tree = |codes: [i16; 2]| {
        let result = |code| {
            DeletableGroupResult::default()
                .with_group_id(crate::support::group_id("a \" ]"))
                .with_error_code(code)
        };
        Tree::of(&DeleteGroupsResponse::default().with_results(codes.map(result).into()))
    };
    assert_eq!(tree([1, 2]).differences(&tree([2, 1])), []);
    assert_eq!(
        tree([1, 2]).differences(&tree([3, 1])),
        [(".results.error_code".into(), "2".into(), "3".into())]
    );
}
