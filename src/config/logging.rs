//! What the broker's own log has, and in which form.

use tracing::Level;

use super::given::Given;

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Copy, Debug)]
pub struct LogSettings {
    pub level: Level,
    pub is_json: bool,
}

impl LogSettings {
    pub(super) fn build(given: &Given) -> Self {
        Self {
            level: given.value("spool.log.level").text().parse().expect("each choice is a level"),
            is_json: given.value("spool.log.format").text() == "json",
        }
    }
}
