//! The `key=value` properties of Kafka's console tools. One that nothing takes is reported.

use std::time::Duration;

use super::{Error, Result, usage, warn};
use crate::client::{self, Profile, PropertyMap};
use crate::config::quoted;

#[derive(Clone, Default)]
pub struct Properties(PropertyMap);

pub fn read(path: &str) -> Result<Properties, String> {
    client::read_properties(path).map(Properties)
}

impl Properties {
    /// Of two with one key, the later wins.
    pub fn new(given: &[(String, String)]) -> Self {
        Self::default().with(given)
    }

    pub fn with(mut self, given: &[(String, String)]) -> Self {
        self.0.extend(given.iter().cloned());
        self
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.0.remove(key)
    }

    /// A separator, which cannot be empty.
    pub fn separator(&mut self, key: &str, default: &str) -> Result<String> {
        match self.text(key) {
            Some(text) if text.is_empty() => usage!("the property {key} cannot be empty"),
            text => Ok(text.unwrap_or_else(|| default.to_owned())),
        }
    }

    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(impl AsRef<str>, T)]) -> Result<Option<T>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.as_ref().eq_ignore_ascii_case(text.trim())) {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                let names: Vec<&str> = choices.iter().map(|(name, _)| name.as_ref()).collect();
                usage!("the property {key} takes {}, not {}", names.join(" or "), quoted(&text))
            }
        }
    }

    pub fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    pub fn millis(&mut self, key: &str) -> Result<Option<Duration>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match text.trim().parse::<i32>() {
            Ok(millis @ 1..) => Ok(Some(Duration::from_millis(millis as u64))),
            _ => usage!("the property {key} takes a positive number of milliseconds, not {}", quoted(&text)),
        }
    }

    pub fn into_profile(self) -> Result<Profile> {
        Profile::new(self.0, "spool", warn).map_err(Error::Usage)
    }

    /// Accepts the property `key` without a warning if its value is one of `values`, which are in effect anyway.
    pub fn allow(&mut self, key: &str, values: &[&str]) {
        self.0.retain(|given, value| given != key || !values.contains(&value.trim()));
    }

    /// Fails if a property is left over. Ignoring one of a format would write or show the wrong bytes.
    pub fn refuse_rest(self) -> Result {
        match self.0.keys().next() {
            Some(key) => usage!("the property {key} is not supported; --help lists those that are"),
            None => Ok(()),
        }
    }
}
