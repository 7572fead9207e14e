//! The keys that tokens are signed with: from files, and from the issuer's key set, which is read again as it rotates.
//!
//! A key decides which algorithms may be used with it. A token only chooses among those.

use crate::auth::remote::Error;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::Algorithm::{self, *};
use jsonwebtoken::DecodingKey;
use serde_json::Value;
use std::path::Path;
use x509_cert::der::DecodePem;
use x509_cert::spki::SubjectPublicKeyInfoOwned;

const RSA: &[Algorithm] = &[RS256, RS384, RS512, PS256, PS384, PS512];

#[derive(Clone)]
pub(super) struct Key {
    pub id: Option<String>,
    pub decoding: DecodingKey,
    pub algorithms: Vec<Algorithm>,
}

/// Reads a key set. It leaves out keys for other uses or of unknown kinds, and shared secrets, which are none once served.
pub(super) fn of_set(set: &Value) -> Result<Vec<Key>, Error> {
    let all = set["keys"].as_array().ok_or("the answer is not a key set")?;
    Ok(all
        .iter()
        .filter(|key| key["use"].as_str().is_none_or(|it| it == "sig") && key["kty"] != "oct")
        .filter_map(of_jwk)
        .collect())
}

/// Reads a file that holds a public key or a certificate in PEM, or a JSON web key.
pub(super) fn of_file(id: &str, path: &Path) -> Result<Key, String> {
    let text = crate::tls::read_pem(path)?;
    let key = match serde_json::from_str::<Value>(&text) {
        Ok(set) if set["keys"].is_array() => Err("it is a key set; give one key, or name the set in 'jwks_uri'".into()),
        Ok(jwk) => of_jwk(&jwk).ok_or("it is not a whole JSON web key of RSA, P-256, P-384, Ed25519 or HMAC".into()),
        Err(error) if text.trim_start().starts_with('{') => Err(format!("it is not JSON: {error}")),
        Err(_) if text.contains("PRIVATE KEY") => Err("it is a private key; give the public one".into()),
        Err(_) => of_pem(&text).ok_or("it holds no RSA, P-256, P-384 or Ed25519 public key in PEM".into()),
    };
    let key = key.map_err(|cause: String| format!("{}: {cause}", path.display()))?;
    Ok(Key { id: Some(id.into()), ..key })
}

fn of_jwk(jwk: &Value) -> Option<Key> {
    let part = |name| jwk[name].as_str().map(|text| text.trim_end_matches('='));
    let (decoding, algorithms): (_, &[_]) = match (part("kty")?, part("crv")) {
        ("RSA", _) => (DecodingKey::from_rsa_components(part("n")?, part("e")?).ok()?, RSA),
        ("EC", Some("P-256")) => (DecodingKey::from_ec_components(part("x")?, part("y")?).ok()?, &[ES256]),
        ("EC", Some("P-384")) => (DecodingKey::from_ec_components(part("x")?, part("y")?).ok()?, &[ES384]),
        ("OKP", Some("Ed25519")) => (DecodingKey::from_ed_components(part("x")?).ok()?, &[EdDSA]),
        ("oct", _) => {
            (DecodingKey::from_secret(&BASE64_URL_SAFE_NO_PAD.decode(part("k")?).ok()?), &[HS256, HS384, HS512])
        }
        _ => return None,
    };
    let is_named =
        |algorithm: &Algorithm| part("alg").is_none_or(|name| name.parse().is_ok_and(|it: Algorithm| it == *algorithm));
    Some(Key {
        id: jwk["kid"].as_str().map(String::from),
        decoding,
        algorithms: algorithms.iter().copied().filter(is_named).collect(),
    })
}

fn of_pem(text: &str) -> Option<Key> {
    let text = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty())).join("\n");
    if let Ok(("RSA PUBLIC KEY", der)) = x509_cert::der::pem::decode_vec(text.as_bytes()) {
        return Some(Key { id: None, decoding: DecodingKey::from_rsa_der(&der), algorithms: RSA.into() });
    }
    let of_certificate =
        || Some(x509_cert::Certificate::from_pem(&text).ok()?.tbs_certificate().subject_public_key_info().clone());
    let public = SubjectPublicKeyInfoOwned::from_pem(&text).ok().or_else(of_certificate)?;
    let bytes = public.subject_public_key.as_bytes()?;
    let (decoding, algorithms): (_, &[_]) = match (&*public.algorithm.oid.to_string(), bytes.len()) {
        ("1.2.840.113549.1.1.1", _) => (DecodingKey::from_rsa_der(bytes), RSA),
        ("1.2.840.10045.2.1", 65) => (DecodingKey::from_ec_der(bytes), &[ES256]),
        ("1.2.840.10045.2.1", 97) => (DecodingKey::from_ec_der(bytes), &[ES384]),
        ("1.3.101.112", _) => (DecodingKey::from_ed_der(bytes), &[EdDSA]),
        _ => return None,
    };
    Some(Key { id: None, decoding, algorithms: algorithms.into() })
}
