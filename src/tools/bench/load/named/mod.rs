//! The named loads, each a load file.

pub const NAMED: [(&str, &str); 4] = [
    ("logs", include_str!("logs.yaml")),
    ("events", include_str!("events.yaml")),
    ("many-producers", include_str!("many-producers.yaml")),
    ("many-partitions", include_str!("many-partitions.yaml")),
];
