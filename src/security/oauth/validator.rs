//! Validates a token, and gives its user and its remaining lifetime.

use std::time::{Duration, UNIX_EPOCH};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, Validation};
use serde_json::Value;

use super::jwks::Jwks;
use crate::config::TokenValidation;

pub struct Validator {
    pub jwks: Jwks,
    /// All but the algorithm, which is the token's if its key allows that.
    validation: Validation,
    clock_skew: Duration,
    subject_claim: String,
}

/// Its text is for the client too, and so has nothing of the token or of the settings' values.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the token is not a JWT that is signed with RSA, ES256, ES384 or EdDSA")]
    Unsigned,
    #[error("the token's key is not among those of sasl.oauthbearer.jwks.endpoint.url")]
    UnknownKey,
    #[error("the token's signature is not that of its key")]
    WrongSignature,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet")]
    Early,
    #[error("the token's issuer is not sasl.oauthbearer.expected.issuer")]
    Issuer,
    #[error("the token's audience is not among sasl.oauthbearer.expected.audience")]
    Audience,
    #[error("the token's claim {0} is missing or malformed")]
    Claim(String),
    #[error("the token names no user in the claim of sasl.oauthbearer.sub.claim.name")]
    NoSubject,
    #[error("the client asks to act as another user than its token's")]
    OtherUser,
}

impl Validator {
    /// Blocks until it has keys. The error says what to do.
    pub fn new(settings: &TokenValidation) -> Result<Self, String> {
        let mut validation = Validation::new(Algorithm::RS256);
        (validation.leeway, validation.validate_nbf) = (settings.clock_skew.as_secs(), true);
        // The library compares only claims that are there.
        validation.validate_aud = !settings.audiences.is_empty();
        if validation.validate_aud {
            validation.set_audience(&settings.audiences);
            validation.required_spec_claims.insert("aud".into());
        }
        if let Some(issuer) = &settings.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        let (clock_skew, subject_claim) = (settings.clock_skew, settings.subject_claim.clone());
        Ok(Self { jwks: Jwks::load(settings)?, validation, clock_skew, subject_claim })
    }

    /// The user, and for how long the token still holds.
    pub fn validate(&self, token: &str) -> Result<(String, Duration), Rejection> {
        let claims = self.verified_claims(token)?;
        let seconds = |name: &str| {
            let time = claims[name].as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            time.ok_or_else(|| Rejection::Claim(name.into()))
        };
        // Kafka requires it, though it does not compare it.
        seconds("iat")?;
        let user = claims[&self.subject_claim].as_str().filter(|user| !user.trim().is_empty());
        let (expiry, now) = (seconds("exp")?, UNIX_EPOCH.elapsed().unwrap_or_default());
        // One that passes only thanks to the allowance for skew lasts as long as that does.
        let end = if expiry > now { expiry } else { expiry.saturating_add(self.clock_skew) };
        let lifetime = end.checked_sub(now).ok_or(Rejection::Expired)?;
        Ok((user.ok_or(Rejection::NoSubject)?.to_owned(), lifetime))
    }

    /// Keys and addresses in the token's own header are never looked at.
    fn verified_claims(&self, token: &str) -> Result<Value, Rejection> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| Rejection::Unsigned)?;
        if AlgorithmFamily::Hmac.algorithms().contains(&header.alg) {
            return Err(Rejection::Unsigned);
        }
        let validation = Validation { algorithms: vec![header.alg], ..self.validation.clone() };
        let mut rejection = Rejection::UnknownKey;
        for key in self.jwks.keys().iter().filter(|key| header.kid.is_none() || key.id == header.kid) {
            if header.kid.is_some() {
                rejection = Rejection::WrongSignature;
            }
            if !key.is_for(header.alg) {
                continue;
            }
            return match jsonwebtoken::decode(token, &key.public, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(decoded) => Ok(decoded.claims),
                Err(ErrorKind::InvalidSignature) => continue,
                Err(ErrorKind::ExpiredSignature) => Err(Rejection::Expired),
                Err(ErrorKind::ImmatureSignature) => Err(Rejection::Early),
                Err(ErrorKind::InvalidIssuer) => Err(Rejection::Issuer),
                Err(ErrorKind::InvalidAudience) => Err(Rejection::Audience),
                Err(ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name)) => {
                    Err(Rejection::Claim(name))
                }
                Err(_) => Err(Rejection::Unsigned),
            };
        }
        Err(rejection)
    }
}
