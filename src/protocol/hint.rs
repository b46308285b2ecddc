//! Where a partition's leader is, as a Produce or Fetch reply tells a client that asked another broker
//! (KIP-951).

use super::wire::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderHint {
    pub id: i32,
    pub epoch: i32,
}

impl LeaderHint {
    pub(super) fn encode(self) -> [u8; 9] {
        let mut bytes = [0; 9];
        bytes[..4].copy_from_slice(&self.id.to_be_bytes());
        bytes[4..8].copy_from_slice(&self.epoch.to_be_bytes());
        bytes
    }
}

pub struct NodeEndpoint<'a> {
    pub id: i32,
    pub host: &'a str,
    pub port: u16,
    pub rack: Option<&'a str>,
}

/// The brokers that one reply's hints name.
#[derive(Default)]
pub struct LeaderHints<'a>(Vec<NodeEndpoint<'a>>);

impl<'a> LeaderHints<'a> {
    pub fn add(&mut self, endpoint: NodeEndpoint<'a>) {
        if self.0.iter().all(|other| other.id != endpoint.id) {
            self.0.push(endpoint);
        }
    }

    /// Ends a reply. `is_known` says whether its version has the field.
    #[inline]
    pub(super) fn write_endpoints(&self, is_known: bool, writer: &mut Writer) {
        if self.0.is_empty() || !is_known {
            return writer.no_tags();
        }
        let mut contents = Vec::new();
        let mut field = Writer::new(&mut contents, true);
        field.array_len(self.0.len());
        for endpoint in &self.0 {
            field.i32(endpoint.id);
            field.string(endpoint.host.as_bytes());
            field.i32(endpoint.port.into());
            field.nullable_string(endpoint.rack.map(str::as_bytes));
            field.no_tags();
        }
        writer.one_tag(0, &contents);
    }

    #[cfg(test)]
    pub(super) fn sample() -> Self {
        Self(vec![NodeEndpoint { id: 2, host: "h", port: 9, rack: None }])
    }
}
