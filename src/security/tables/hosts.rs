//! The host of an ACL: every client, one address, or a subnet (KIP-1276).
//!
//! An ACL keeps its host as it was typed, and filters compare that text, as in Kafka.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::WILDCARD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    All,
    Address(IpAddr),
    /// The bits after its prefix do not count.
    Subnet(IpNet),
}

impl Hosts {
    /// An IPv4 client stays IPv4 on an IPv6 listener, so no IPv6 subnet contains it, not even `::/0`.
    pub fn contains(self, client: IpAddr) -> bool {
        match self {
            Self::All => true,
            Self::Address(address) => address.to_canonical() == client.to_canonical(),
            Self::Subnet(subnet) => subnet.contains(&client.to_canonical()),
        }
    }
}

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == WILDCARD {
            return Ok(Self::All);
        }
        if !text.contains('/') {
            // Kafka accepts a host name here, and a denial for it then matches no client.
            let advice = "a host is *, an IP address, or a subnet such as 10.0.0.0/8";
            return text.parse().map(Self::Address).map_err(|_| advice);
        }
        match text.parse() {
            Ok(IpNet::V6(subnet)) if subnet.addr().to_ipv4_mapped().is_some() => {
                Err("a subnet of IPv4 is written without ::ffff:, as in 10.0.0.0/8")
            }
            Ok(subnet) => Ok(Self::Subnet(subnet)),
            Err(_) => Err(
                "a subnet is an IP address without leading zeros, and a prefix length: up to /32 for IPv4, or /128 for IPv6",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_has_the_clients_that_it_has_in_kafka() {
        for (host, inside, outside) in [
            ("10.1.2.0/24", "10.1.2.0 10.1.2.255 ::ffff:10.1.2.3", "10.1.1.255 10.1.3.0 ::10.1.2.3"),
            ("10.1.2.77/25", "10.1.2.0 10.1.2.127", "10.1.2.128"),
            ("10.1.2.3/32", "10.1.2.3", "10.1.2.2"),
            ("0.0.0.0/0", "255.255.255.255 ::ffff:1.2.3.4", "::1"),
            ("::/0", "::1 2001:db8::1", "1.2.3.4 ::ffff:1.2.3.4"),
            ("2001:DB8::5/32", "2001:db8:: 2001:db8:ffff::1", "2001:db9::"),
            ("0:0:0:0:0:0:0:1/128", "::1", "::2 0.0.0.1"),
            ("::ffff:10.1.2.3", "10.1.2.3", "10.1.2.4"),
        ] {
            let has = |client: &str| host.parse::<Hosts>().unwrap().contains(client.parse().unwrap());
            assert!(inside.split(' ').all(has) && !outside.split(' ').any(has), "{host}");
        }
    }

    #[test]
    fn a_host_that_no_client_could_have_is_refused() {
        let bad = "|db1|db1/8|/8|10.0.0.0/|10.0.0.0/33|10.0.0.0/-1|10.0/16|10.0.0.256/8|10.0.0.0/8/8|10.0.0.0/8 |\
                   10.0.0.0/255.0.0.0|::/129|::ffff:10.0.0.0/104|*/8|010.0.0.0/8";
        bad.split('|').for_each(|host| assert!(host.parse::<Hosts>().is_err(), "{host}"));
    }
}
