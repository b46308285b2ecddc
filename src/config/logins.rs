//! Where a listener's users come from if it has no JAAS entry of its own: a JAAS file, or an image's variables.

use std::collections::BTreeMap;

use super::host::{Host, NOT_UTF8, decode};
use super::images::{ImageUsers, JavaProperties};
use super::jaas::{self, Jaas, LACKING_MODULE, Module};
use super::sasl::Mechanism;
use super::secret::Secret;

pub(super) const JAAS_FILE: &str = "spool.jaas.file";

/// Who dials a listener besides clients.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Clients,
    Brokers,
    Controller,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Logins {
    /// As in Kafka, a fault counts only once a listener needs the file.
    pub file: Option<Result<JaasFile, String>>,
    pub image: Option<ImageUsers>,
}

impl Logins {
    /// The error completes a sentence that starts with [`JAAS_FILE`].
    pub fn entry(&self, listener: &str, mechanism: Mechanism, role: Role) -> Result<Option<Jaas>, String> {
        let module = Module::of(mechanism);
        // Bitnami's image writes an entry for each listener, and that wins over a file.
        let image = self.image.as_ref().filter(|users| users.has_entries);
        if let Some(entry) = image.and_then(|users| entry_of_image(users, module, role)) {
            return Ok(Some(entry));
        }
        let Some(file) = &self.file else { return Ok(None) };
        let sections = [&format!("{}.KafkaServer", listener.to_ascii_lowercase()), "KafkaServer"];
        file.as_ref().map_err(Clone::clone)?.entry(&sections, module)
    }

    /// Bitnami's image stores its clients' passwords for SCRAM, whatever the JAAS entries have.
    pub fn stored_by_image(&self, mechanism: Mechanism, role: Role) -> BTreeMap<String, Secret> {
        let image = self.image.as_ref().filter(|_| mechanism.is_scram() && role != Role::Controller);
        image.map(|users| users.clients.clone()).unwrap_or_default()
    }

    /// The end of a message that says that nodes have no login.
    pub fn advice_of_image(&self, role: Role) -> &'static str {
        match role {
            _ if !self.image.as_ref().is_some_and(|users| users.has_entries) => "",
            Role::Controller => "; or set KAFKA_CONTROLLER_PASSWORD, for which spool has no default",
            _ => "; or set KAFKA_INTER_BROKER_PASSWORD, for which spool has no default",
        }
    }
}

fn entry_of_image(users: &ImageUsers, module: Module, role: Role) -> Option<Jaas> {
    let own = match role {
        Role::Clients => None,
        Role::Brokers => users.inter_broker.as_ref(),
        Role::Controller => users.controller.as_ref(),
    };
    let clients = users.clients.iter().filter(|_| role != Role::Controller);
    let named = own.map(|(name, password)| (name, password)).into_iter().chain(clients);
    let mut options =
        BTreeMap::from_iter(named.map(|(name, password)| (format!("user_{name}"), password.clone())));
    if let Some((name, password)) = own {
        options.extend([("username".into(), Secret::new(name)), ("password".into(), password.clone())]);
        options.insert(format!("user_{name}"), password.clone());
    }
    (!options.is_empty() && module != Module::OAuthBearer).then_some(Jaas { module, options })
}

#[derive(Clone, Debug)]
pub(super) struct JaasFile {
    path: String,
    sections: BTreeMap<String, Vec<Jaas>>,
    /// Java's system properties that its values name.
    properties: BTreeMap<String, Secret>,
}

impl JaasFile {
    /// The error completes a sentence that starts with the name of what names the file.
    pub fn read(path: &str, host: &dyn Host) -> Result<Self, String> {
        let bytes = host
            .read(path.as_ref())
            .map_err(|error| format!("is {path:?}, which cannot be read: {error}"))?;
        let sections = jaas::parse_file(&decode(&bytes))
            .map_err(|(line, fault)| format!("is {path:?}, which has a fault in line {line}: {fault}"))?;
        let java = JavaProperties::read(host);
        let values = sections.values().flatten().flat_map(|entry| entry.options.values());
        let names = values
            .flat_map(|value| value.reveal().split("${").skip(1))
            .filter_map(|rest| rest.split('}').next());
        let properties =
            names.filter_map(|name| Some((name.to_owned(), Secret::new(java.get(name)?)))).collect();
        Ok(Self { path: path.to_owned(), sections, properties })
    }

    /// What the first of these sections that exists has for a module.
    pub fn entry(&self, sections: &[&str], module: Module) -> Result<Option<Jaas>, String> {
        let Some((section, entries)) = sections.iter().find_map(|name| self.sections.get_key_value(*name))
        else {
            return Ok(None);
        };
        let fault =
            |problem: &str| format!("is {:?}, whose section {} {problem}", self.path, section.escape_debug());
        if entries.iter().any(|entry| entry.module == Module::Other) {
            return Err(fault(LACKING_MODULE));
        }
        // The first entry with an option wins. A name and its password may be in another mechanism's entry.
        let of_module =
            entries.iter().filter(|entry| entry.module == module).flat_map(|entry| &entry.options);
        let login =
            entries.iter().find(|entry| entry.own().is_some()).into_iter().flat_map(|entry| &entry.options);
        let mut options = BTreeMap::new();
        for (key, value) in of_module.chain(login.filter(|(key, _)| *key == "username" || *key == "password"))
        {
            if key.contains('\u{fffd}') || value.reveal().contains('\u{fffd}') {
                return Err(fault(&format!("has a name or a value that does not decode: {NOT_UTF8}")));
            }
            let value = self.expand(value.reveal()).ok_or_else(|| {
                fault(&format!(
                    "has ${{...}} in {}, but KAFKA_OPTS sets no such property with -D; config providers apply only \
                     to sasl.jaas.config",
                    key.escape_debug()
                ))
            })?;
            options.entry(key.clone()).or_insert(Secret::new(value));
        }
        Ok(Some(Jaas { module, options }))
    }

    /// Java replaces `${name}` in a file's values with that system property.
    fn expand(&self, value: &str) -> Option<String> {
        let mut pieces = value.split("${");
        let mut text = pieces.next()?.to_owned();
        for piece in pieces {
            match piece.split_once('}') {
                Some((name, rest)) => text.extend([self.properties.get(name)?.reveal(), rest]),
                None => text.extend(["${", piece]),
            }
        }
        Some(text)
    }
}

/// The `sasl.jaas.config` that stands for the section `KafkaClient` of the JAAS file in `KAFKA_OPTS`, if there is one.
pub fn client_entry(mechanism: &str, host: &dyn Host) -> Result<Option<String>, String> {
    let java = JavaProperties::read(host);
    let (Some((path, origin)), Ok(mechanism)) = (java.jaas_file(), Mechanism::parse(mechanism)) else {
        return Ok(None);
    };
    let entry =
        JaasFile::read(path, host).and_then(|file| file.entry(&["KafkaClient"], Module::of(mechanism)));
    Ok(entry.map_err(|problem| format!("the JAAS file of {origin} {problem}"))?.map(|entry| entry.to_text()))
}
