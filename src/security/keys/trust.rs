//! Whether a peer's certificate is trusted: it is in the truststore itself, or webpki finds a path from it to an
//! authority there. The rest only puts a refusal into words.

use std::collections::HashSet;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::certificate::{self, Role, is_self_issued, named};
use super::pss;
use super::restated::{Restated, host_in_subject};
use crate::protocol::excerpt;

/// Java's client takes no message of the handshake beyond 32 KiB.
const MAX_HINT_BYTES: usize = 30_000;
/// Of a chain that is refused, so many are searched for the cause.
const MAX_EXPLAINED: usize = 10;

#[derive(Debug)]
pub(super) struct Trust {
    certificates: HashSet<CertificateDer<'static>>,
    /// Those among them that may sign other certificates.
    authorities: Vec<TrustAnchor<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    /// `None` if none of them can be read.
    pub fn new(
        certificates: Vec<CertificateDer<'static>>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Option<Self> {
        let mut trust = Self { certificates: HashSet::new(), authorities: Vec::new(), algorithms };
        for der in &certificates {
            let Ok(parsed) = certificate::parse(der) else { continue };
            if trust.certificates.insert(der.clone()) && certificate::is_authority(&parsed) {
                trust
                    .authorities
                    .extend(webpki::anchor_from_trusted_cert(der).map(|anchor| anchor.to_owned()));
            }
        }
        (!trust.certificates.is_empty()).then_some(trust)
    }

    fn parsed(&self) -> impl Iterator<Item = X509Certificate<'_>> {
        self.certificates.iter().filter_map(|der| certificate::parse(der).ok())
    }

    fn for_certificates(&self) -> impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm> {
        self.algorithms.all.iter().copied().chain(pss::algorithms())
    }

    fn verify(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        role: Role,
        host: Option<&ServerName>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let parsed =
            certificate::parse(own).map_err(|problem| refusal(format!("its certificate {problem}")))?;
        let refuse = |problem| refusal(format!("its {} {problem}", named(&parsed)));
        certificate::check_key(&parsed).map_err(refuse)?;
        certificate::check_dates(&parsed, now).map_err(refuse)?;
        certificate::check_usage(&parsed, role).map_err(refuse)?;
        let in_subject = host_in_subject(&parsed).filter(|_| matches!(host, Some(ServerName::DnsName(_))));
        let restated = restate(own, in_subject)?;
        let copy = EndEntityCert::try_from(restated.copy()).map_err(|error| refuse(in_words(&error)))?;
        if !self.certificates.contains(own) {
            let algorithms: Vec<_> = self.for_certificates().map(|inner| restated.algorithm(inner)).collect();
            let algorithms: Vec<_> =
                algorithms.iter().map(|one| one as &dyn SignatureVerificationAlgorithm).collect();
            let usage = match role {
                Role::Server => KeyUsage::server_auth(),
                Role::Client => KeyUsage::client_auth(),
            };
            // webpki does not look at an intermediate's key usages.
            let may_sign = |der: &&CertificateDer| {
                certificate::parse(der).is_ok_and(|one| certificate::is_authority(&one))
            };
            let intermediates: Vec<_> = chain.iter().filter(may_sign).cloned().collect();
            copy.verify_for_usage(&algorithms, &self.authorities, &intermediates, now, usage, None, None)
                .map_err(|error| self.explain(&parsed, chain, now, &error))?;
        }
        let Some(host) = host else { return Ok(()) };
        copy.verify_is_valid_for_subject_name(host).map_err(|_| {
            refuse(format!(
                "is not for the host {:?}, which must be among its subject alternative names, or be its CN if it has \
                 no DNS name there, unless ssl.endpoint.identification.algorithm is empty",
                excerpt(&host.to_str(), 253)
            ))
        })
    }

    /// webpki says what kind of fault a path has, but not in which certificate, and takes a weak key for a wrong one.
    fn explain(
        &self,
        own: &X509Certificate,
        chain: &[CertificateDer],
        now: UnixTime,
        error: &webpki::Error,
    ) -> Error {
        let sent = chain.iter().take(MAX_EXPLAINED).filter_map(|der| certificate::parse(der).ok());
        let (mut sent, trusted): (Vec<_>, Vec<_>) = (sent.collect(), self.parsed().collect());
        let mut path = vec![own.clone()];
        loop {
            let last = &path[path.len() - 1];
            let is_issuer = |one: &X509Certificate| certificate::names_as_issuer(last, one);
            if let Some(root) = trusted.iter().find(|one| is_issuer(one)) {
                path.push(root.clone());
                break;
            }
            match sent.iter().position(is_issuer) {
                Some(next) if !is_self_issued(last) => path.push(sent.remove(next)),
                _ => return CertificateError::UnknownIssuer.into(),
            }
        }
        let fault = |signed: &X509Certificate, issuer: &X509Certificate| {
            let of_issuer = |problem| format!("is signed by the {}, which {problem}", named(issuer));
            if !certificate::is_authority(issuer) {
                return Err(of_issuer(match issuer.version() {
                    X509Version::V1 => "is of version 1 and no root, and so no authority's".into(),
                    _ => "is no authority's: it lacks CA:TRUE, or the key usage keyCertSign".into(),
                }));
            }
            certificate::check_key_of_authority(issuer).map_err(of_issuer)?;
            if !self.certificates.contains(&CertificateDer::from(issuer.as_raw())) {
                certificate::check_dates(issuer, now).map_err(of_issuer)?;
            }
            certificate::check_signature_hash(signed)?;
            let algorithm = super::asn1::descendant(signed.as_raw(), &[1]).and_then(super::asn1::contents);
            if !self.for_certificates().any(|known| Ok(&*known.signature_alg_id()) == algorithm) {
                return Err(certificate::unknown_signature(signed));
            }
            Ok(())
        };
        let found = path.windows(2).find_map(|pair| Some((&pair[0], fault(&pair[0], &pair[1]).err()?)));
        match found {
            Some((signed, problem)) => refusal(format!("its {} {problem}", named(signed))),
            None if matches!(error, webpki::Error::UnknownIssuer) => CertificateError::UnknownIssuer.into(),
            None => refusal(format!("its {} {}", named(own), in_words(error))),
        }
    }
}

fn in_words(error: &webpki::Error) -> String {
    use webpki::Error::*;
    match error {
        InvalidSignatureForPublicKey | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            "has a signature that is not that of the truststore's authority of the same name".into()
        }
        NameConstraintViolation => "has a name that its authority may not sign".into(),
        PathLenConstraintViolated => "has a longer chain than its authority allows".into(),
        RequiredEkuNotFoundContext(_) => {
            "has an authority whose extended key usages leave this use out".into()
        }
        UnsupportedCriticalExtension => {
            "has a critical extension that spool does not know, or its chain has".into()
        }
        other => format!("is refused ({})", excerpt(&other.to_string(), 100)),
    }
}

fn refusal(why: String) -> Error {
    CertificateError::Other(OtherError(Arc::from(Box::from(why)))).into()
}

fn restate<'a>(own: &'a CertificateDer, host: Option<&str>) -> Result<Restated<'a>, Error> {
    Restated::new(own, host).map_err(|error| refusal(format!("its certificate cannot be read ({error})")))
}

/// The part that rustls's two traits share: the proof that the peer holds its certificate's key.
macro_rules! verify_handshake {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            own: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, restate(own, None)?.copy(), signed, &self.trust.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            own: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, restate(own, None)?.copy(), signed, &self.trust.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.trust.algorithms.supported_schemes()
        }
    };
}

#[derive(Debug)]
pub(super) struct ServerVerifier {
    trust: Trust,
    checks_host: bool,
}

impl ServerVerifier {
    pub fn new(trust: Trust, checks_host: bool) -> Self {
        Self { trust, checks_host }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        host: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.trust.verify(own, chain, Role::Server, self.checks_host.then_some(host), now)?;
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake!();
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    trust: Trust,
    is_required: bool,
    /// Java shows only a certificate that one of these has issued, or any if there are none.
    hints: Vec<DistinguishedName>,
}

impl ClientVerifier {
    pub fn new(trust: Trust, is_required: bool) -> Self {
        let mut subjects: HashSet<_> = trust.parsed().map(|one| one.subject().as_raw().to_vec()).collect();
        if subjects.iter().map(|subject| subject.len() + 2).sum::<usize>() > MAX_HINT_BYTES {
            subjects.clear();
        }
        Self { trust, is_required, hints: subjects.into_iter().map(Into::into).collect() }
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.trust.verify(own, chain, Role::Client, None, now)?;
        Ok(ClientCertVerified::assertion())
    }

    verify_handshake!();
}
